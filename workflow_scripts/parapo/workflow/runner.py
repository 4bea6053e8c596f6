"""Run one task in this process: offline, with a lock on its output, and able to stop on Ctrl-C or at the time limit."""

import logging
import os
import pkgutil
import re
import signal
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
from filelock import Timeout

from parapo.artifacts import files, interrupts
from parapo.artifacts.resume import time_limit_event
from parapo.artifacts.task import Task, log
from parapo.errors import TimeLimitReached, UserError, exit_on_expected_error
from parapo.plugins import load_job_plugins
from parapo.stage_settings.base import StageSettings
from parapo.workflow import slurm
from parapo.workflow.resources import OOM_MARKER_PREFIX
from parapo.workflow.stages import STAGES
from parapo.workflow.tasks import parse_task

_QUIET_VARIABLES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
_GPU_JOB_VARIABLES = {
    # A job runs on one node.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # FlashInfer's sampler is compiled with nvcc, which many nodes lack, and seeded requests do not use it.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_COMPILE_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "VLLM_CACHE_ROOT")


def run_command_line(arguments: Sequence[str]) -> None:
    """Run the task in the `arguments` that follow `python -m parapo job`. Exit with a message on a user's error."""
    parser = ArgumentParser(prog="python -m parapo job", description="Run one job. Snakemake calls this command.")
    parser.add_argument("--task", required=True, help="the stage, paths and runtime options, as JSON")
    parser.add_argument("--settings", required=True, help="the stored settings, as JSON")
    parser.add_argument("--parent", type=int, help="the id of a process whose exit terminates the job")
    options = parser.parse_args(arguments)
    try:
        with exit_on_expected_error():
            run_task(parse_task(options.task, options.settings), options.parent)
    except KeyboardInterrupt:
        sys.exit(interrupts.INTERRUPTED_EXIT_CODE)
    except RuntimeError as error:
        if not re.search(r"gloo.*Connection (closed|reset) by peer", str(error)):
            raise
        # Another process of this job has exited, and has reported the cause.
        sys.exit(1)


def run_task(task: Task[StageSettings], parent_pid: int | None) -> None:
    """Configure this process as a job, and execute `task`. The job is killed if the process `parent_pid` exits."""
    stage = STAGES[task.stage]
    configure_logging(" ".join(task.partial_directory.parts[2:]))
    install_time_limit_handler()
    interrupts.install_interrupt_handler()
    if parent_pid:
        threading.Thread(target=_watch_snakemake, args=[parent_pid], daemon=True).start()
    if stage.placement != "network":
        enable_offline_mode()
    if not stage.imports_torch and "model" in task.inputs and not task.runtime.plugin_files:
        import_tokenizers_without_torch()
    try:
        with (
            acquire_output_lock(task.partial_directory) if task.runtime.is_main_process else nullcontext(),
            prepare_devices(task) if stage.uses_gpu else nullcontext(),
        ):
            execute_task(task)
    except TimeLimitReached:
        if task.runtime.is_main_process:
            log.info("Near the time limit. The progress is saved, and the job will resume from it.")
            slurm.requeue_current_job()
            sys.exit(os.EX_TEMPFAIL)


def execute_task(task: Task[StageSettings]) -> None:
    """Load the plugins of `task` and call its stage function, without configuring the process."""
    load_job_plugins(task.runtime.plugin_files, getattr(task.settings, "plugins", ()))
    pkgutil.resolve_name(STAGES[task.stage].function)(task)


def configure_logging(label: str) -> None:
    """Send the package's log to stderr with the prefix `label`, and silence the libraries' progress and telemetry."""
    for name, value in _QUIET_VARIABLES.items():
        os.environ.setdefault(name, value)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s [{label}] %(message)s", "%H:%M:%S"))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)


@contextmanager
def acquire_output_lock(partial_directory: Path) -> Iterator[None]:
    """Hold the lock of `partial_directory`, first waiting for any other process that holds it."""
    lock = files.create_lock(Path(f"{partial_directory}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another job that is working in %s", partial_directory)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def install_time_limit_handler() -> None:
    """Set `time_limit_event` when SLURM sends SIGUSR1 before the time limit."""
    signal.signal(signal.SIGUSR1, lambda *_: time_limit_event.set())
    # The signal would kill child processes, such as vLLM's. They inherit this thread's signal mask, so this thread
    # blocks the signal, and an idle thread receives it.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])


def disable_hub_kernels() -> None:
    """Stop transformers from running kernels from the Hub or its cache. Some architectures load one on import."""
    os.environ["USE_HUB_KERNELS"] = "0"
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]


def enable_offline_mode() -> None:
    """Stop the Hugging Face libraries in this process from using the network or Hub kernels."""
    disable_hub_kernels()
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in _list_offline_modules():
        sys.modules[name].HF_HUB_OFFLINE = True  # type: ignore[attr-defined]


def _list_offline_modules() -> set[str]:
    """Return the names of the modules that have already read HF_HUB_OFFLINE, which they do when they are imported."""
    return sys.modules.keys() & {"huggingface_hub.constants", "datasets.config"}


@contextmanager
def use_offline_mode() -> Iterator[None]:
    """Apply `enable_offline_mode` within the block only, so that a user's program can download afterwards."""
    from huggingface_hub import constants

    was_offline = constants.HF_HUB_OFFLINE
    variables = {name: os.environ.get(name) for name in ("HF_HUB_OFFLINE", "USE_HUB_KERNELS")}
    had_kernels = "kernels" in sys.modules
    enable_offline_mode()
    try:
        yield
    finally:
        for name in _list_offline_modules():
            sys.modules[name].HF_HUB_OFFLINE = was_offline  # type: ignore[attr-defined]
        for name, value in variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        if not had_kernels:
            del sys.modules["kernels"]


def import_tokenizers_without_torch() -> None:
    """Import transformers with torch hidden, which takes a third of the time. The process then cannot run a model."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            from transformers import AutoConfig, AutoTokenizer  # noqa: F401
        finally:
            del sys.modules["torch"]


def kill_processes(processes: Iterable[psutil.Process]) -> None:
    """Send SIGKILL to those of `processes` that still exist."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill_process_tree() -> None:
    """Kill this process and all of its descendants."""
    kill_processes([*psutil.Process().children(recursive=True), psutil.Process()])


def _watch_snakemake(pid: int) -> None:
    """Interrupt this job when the run is interrupted, and kill it when Snakemake's process `pid` exits.

    Without Snakemake, nothing records the result, so the job would rerun.
    """
    with suppress(psutil.NoSuchProcess):
        snakemake = psutil.Process(pid)
        while snakemake.is_running() and snakemake.status() != psutil.STATUS_ZOMBIE:
            if interrupts.INTERRUPT_MARKER.exists() and not interrupts.interrupt_event.is_set():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(0.5)
    kill_process_tree()


@contextmanager
def prepare_devices(task: Task[StageSettings]) -> Iterator[None]:
    """Limit the process to the GPUs of `task`, and write a marker file if the block runs out of GPU memory."""
    gpu_count = task.runtime.gpus
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count))))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible_devices.split(",")[:gpu_count])
    if STAGES[task.stage].distributed and "OMP_NUM_THREADS" in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(max(1, int(os.environ["OMP_NUM_THREADS"]) // gpu_count))
    # Jobs that compile kernels into one cache on a network file system race, so each job has a private cache.
    with tempfile.TemporaryDirectory(prefix="parapo-", ignore_cleanup_errors=True) as cache_directory:
        cache_variables = {name: f"{cache_directory}/{name}" for name in _COMPILE_CACHE_VARIABLES}
        for name, value in (_GPU_JOB_VARIABLES | cache_variables).items():
            os.environ.setdefault(name, value)
        import torch

        if task.runtime.needs_gpu and not torch.cuda.is_available():
            raise UserError(
                f"This job needs a GPU, and torch {torch.__version__} (CUDA {torch.version.cuda}) finds none. Check "
                "site.gpu_partition and the node's driver, or set `site: {allow_cpu: true}` to run it on the CPU."
            )
        try:
            yield
        except torch.OutOfMemoryError:
            # `resources` counts the markers, and gives the next attempt a smaller micro-batch or more GPUs.
            task.partial_directory.mkdir(parents=True, exist_ok=True)
            (task.partial_directory / f"{OOM_MARKER_PREFIX}{task.runtime.oom_count + 1}").touch()
            raise
