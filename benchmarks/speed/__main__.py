"""Time each expensive stage against a baseline from standard libraries, and check that they agree: `make bench`."""

import argparse
import importlib
import os
import platform
import shutil
import sys
import tempfile
import timeit
from contextlib import chdir, suppress
from pathlib import Path

os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "USE_HUB_KERNELS": "0"}
# Both parapo and the baselines get one GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

import baselines
import commands
import guarding
import indexing
import project
import selection
import torch
from cases import print_note
from parapo import metrics
from parapo.errors import UserError
from parapo.modeling import loading
from steady_state import SteadyStateBenchmarks

COMPARED_STAGES = ("segment", "scan", "audit", "paraphrase", "dpo", "sys_mix", "memory", "token_klr")
COMPARED_STAGES += ("evaluate", "creativity", "chain", "steady_scan", "steady_dpo")
ALL_STAGES = (*COMPARED_STAGES, "guard", "index", "select", "commands")
"""The last three ignore --models, and the last two have no baseline."""
HAS_GPU = baselines.DEVICE == "cuda"


def measure_peak_flops(dtype, max_seconds):
    """Return the best FLOP/s of a large matmul in `dtype` within `max_seconds`: the hardware's practical maximum."""
    size = 8192 if HAS_GPU else 1536
    matrix = torch.randn(size, size, dtype=dtype, device=baselines.DEVICE)
    # An underestimate would inflate every utilization, so take the best of many runs. `item` waits for the GPU.
    timer = timeit.Timer(lambda: [matrix @ matrix for _ in range(4)][-1][0, 0].item())
    durations = []
    while len(durations) < 100 and sum(durations) <= max_seconds:
        durations.append(timer.timeit(1))
    return 8 * size**3 / min(durations)


def preload_modules():
    """Import the slow modules, so that no stage's time includes them. Only "Corpus to table" counts imports."""
    metrics.split_words("a")
    for name in ("datasets", "peft", "trl.trainer.dpo_trainer", "parapo.training.train", "parapo.auditing.probe"):
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)


def format_result(result, size, peak_flops):
    """Return the Markdown table row of a `Result` for the input size named `size`."""
    utilization = f"{result.flop_count / result.cost / peak_flops:.0%}" if result.flop_count else ""
    costs = [f"{cost:,.{0 if cost >= 100 else 2}f} {result.unit}" for cost in (result.cost, result.baseline_cost)]
    agreement = result.agreement if result.agrees else f"**DISAGREES**: {result.agreement}"
    cells = [result.stage, size, *costs, f"{result.baseline_cost / result.cost:.1f}x", utilization, agreement]
    return f"| {' | '.join(cells)} |"


def benchmark_model(name, scratch_directory, arguments, dtype, peak_flops):
    """Print the rows of the model `name`, and yield whether each agrees with its baseline."""
    model_directory, has_random_weights = project.prepare_model(name, scratch_directory)
    embedder_directory = (
        model_directory if name == "tiny" else project.prepare_model(project.EMBEDDER, scratch_directory)[0]
    )
    label = f"{Path(name).name} (random)" if has_random_weights else Path(name).name
    candidates = (128, 256, 512, 1024) if HAS_GPU else (32, 64, 128)
    batch_size = baselines.find_fastest_batch_size(baselines.load_model(model_directory, dtype), candidates)
    print_note(f"{label}: `generate` is fastest in batches of {batch_size}")
    for size in arguments.sizes:
        project_directory = scratch_directory / size
        project.write_project(
            project_directory,
            model_directory.absolute(),
            embedder_directory,
            project.get_input_sizes()[size],
            str(dtype).removeprefix("torch."),
            arguments.data_dir,
            arguments.seed,
        )
        with chdir(project_directory):
            benchmarks = SteadyStateBenchmarks(size, batch_size, arguments.profile)
            for stage in (stage for stage in COMPARED_STAGES if stage in arguments.stages):
                try:
                    for result in getattr(benchmarks, f"compare_{stage}")():
                        print(format_result(result, size, peak_flops), flush=True)
                        yield result.agrees
                except (ModuleNotFoundError, UserError, torch.OutOfMemoryError) as error:
                    print(f"| {stage} | {size} ||||| not run: {error} |", flush=True)
        shutil.rmtree(project_directory)


def main():
    """Print the tables, and exit with 1 if any stage disagrees with its baseline."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=project.GPU_MODELS if HAS_GPU else project.CPU_MODELS)
    parser.add_argument("--stages", nargs="+", default=ALL_STAGES, choices=ALL_STAGES)
    parser.add_argument("--sizes", nargs="+", default=("small", "large"), choices=("small", "large"))
    parser.add_argument("--data-dir", type=lambda path: Path(path).absolute(), help="the config's `data_dir`")
    parser.add_argument("--seed", type=int, default=42, help="the seed of the inputs; use another one for tuning")
    parser.add_argument("--precision", default="fastest", choices=("fastest", "bfloat16", "float32"))
    parser.add_argument("--peak-seconds", type=float, default=10, help="the time for measuring the peak FLOP/s")
    parser.add_argument("--profile", action="store_true", help="rerun each parapo stage under the profiler")
    arguments = parser.parse_args()
    dtype = loading.resolve_dtype(arguments.precision)
    preload_modules()
    # parapo's jobs disable cuDNN attention. With it, the baselines would spend most of their time building plans.
    torch.backends.cuda.enable_cudnn_sdp(False)
    peak_flops = measure_peak_flops(dtype, arguments.peak_seconds)
    hardware = torch.cuda.get_device_name() if HAS_GPU else f"{torch.get_num_threads()} {platform.machine()} cores"
    print(f"{hardware}, torch {torch.__version__}, {dtype}, peak {peak_flops / 1e12:.2f} TFLOP/s\n")
    print("| Stage | Input | parapo | Baseline | Speedup | Fraction of peak | Agreement |")
    print("|---|---|---|---|---|---|---|")
    agreements = []
    for name in arguments.models if set(arguments.stages) & set(COMPARED_STAGES) else ():
        with tempfile.TemporaryDirectory(prefix="parapo-bench-") as scratch:
            agreements += benchmark_model(name, Path(scratch), arguments, dtype, peak_flops)
    for name in arguments.models if "guard" in arguments.stages else ():
        with tempfile.TemporaryDirectory(prefix="parapo-bench-") as scratch:
            guarding.print_guard_table(project.prepare_model(name, Path(scratch))[0], dtype)
    if "index" in arguments.stages:
        agreements.append(indexing.print_index_table([indexing.MILLION_WORDS[size] for size in arguments.sizes]))
    if "select" in arguments.stages:
        with tempfile.TemporaryDirectory(prefix="parapo-bench-") as scratch:
            seconds, peak_gigabytes = selection.measure_selection(Path(scratch))
            print(f"\nSelecting from 10 million scores: {seconds:.0f} s and {peak_gigabytes:.2f} GB")
    if "commands" in arguments.stages:
        with tempfile.TemporaryDirectory(prefix="parapo-bench-") as scratch:
            commands.print_command_table(Path(scratch), project.prepare_model("tiny", Path(scratch))[0])
    sys.exit(not all(agreements))


if __name__ == "__main__":
    main()
