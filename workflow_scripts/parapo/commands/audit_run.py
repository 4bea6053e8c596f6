"""Run an audit's stages in this process, reusing the saved work, and write its report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TypeVar

from parapo import __version__
from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.progress import log_activity
from parapo.artifacts.task import Runtime, Task, log
from parapo.auditing.check import check_model
from parapo.auditing.endpoint import open_endpoint
from parapo.auditing.endpoint_count import count_requests
from parapo.auditing.local_subject import load_subject
from parapo.auditing.passages import cut_passages
from parapo.auditing.probe import probe_windows
from parapo.auditing.subject import Subject
from parapo.commands.audited_models import LocalModel, ServedModel, combine_digests, resolve_models
from parapo.commands.encryption import WorkCipher
from parapo.commands.options import AuditOptions
from parapo.commands.output_directory import OutputDirectory
from parapo.config.kinds import DiscoverableExtraction
from parapo.config.settings import EngineSettings, ScoringSettings
from parapo.errors import UserError
from parapo.report.audit import outputs
from parapo.report.audit.checks import decide_verdict
from parapo.report.audit.results import AuditResults
from parapo.report.audit.statistics import AuditStatistics
from parapo.report.formats import DisplayTable
from parapo.report.provenance import AuditProvenance
from parapo.sources import local
from parapo.sources.dropped import format_counts
from parapo.stage_settings.auditing import CutPassagesSettings, ProbeSettings
from parapo.stage_settings.base import StageSettings
from parapo.stage_settings.checks import CheckSettings
from parapo.workflow import runner
from parapo.workflow.tasks import build_standalone_task

SettingsT = TypeVar("SettingsT", bound=StageSettings)
_STAGE_LABELS = {"cut_passages": "passages", "probe": "probe", "check_model": "checks"}


def run_audit(
    corpus: list[Path], model_names: list[str], directory: OutputDirectory, options: AuditOptions
) -> tuple[JsonObject, list[DisplayTable]]:
    """Probe each model on `corpus`, write the report to the claimed `directory`, and return its summary and tables."""
    directory.check_inputs_are_kept({Path(name).resolve() for name in model_names})
    log_activity("Reading the corpus")
    listing = local.list_files(corpus)
    digests = [(label, files.hash_file(path)) for path, label in (listing.visible | listing.hidden).items()]
    allow_listing = local.list_files(options.allow)
    allow_digests = sorted(map(files.hash_file, allow_listing.visible | allow_listing.hidden))
    run = _AuditRun(directory.work_directory, options)
    with run.open_saved_work([digest for _, digest in digests]):
        # Another release may read the same files differently, so its verdict is never reused.
        run.cut_corpus(corpus, files.hash_json([__version__, digests, listing.skipped, allow_digests]))
        models = resolve_models(model_names, options)
        for model in models:
            if isinstance(model, LocalModel):
                run.probe_local_model(model)
            else:
                run.probe_served_model(model, is_gated=options.gate.is_on and model is models[-1])
        log_activity("Writing the report")
        provenance = AuditProvenance(
            command=["parapo", "audit", *map(str, corpus), *options.list_arguments(model=model_names)],
            corpus_digest=combine_digests(digest for _, digest in digests),
            model_digests={
                label: model.digest if isinstance(model, LocalModel) else None
                for label, model in zip(run.subjects, models, strict=True)
            },
        )
        return outputs.write_audit_outputs(directory.path, run.subjects, run.passages_path, options.gate, provenance)


@dataclass(frozen=True)
class _AuditRun:
    """The stages of one audit, whose results are saved in `work_directory`."""

    work_directory: Path
    options: AuditOptions
    subjects: dict[str, AuditStatistics] = field(default_factory=dict)
    """The results of the models probed so far, by label. The first is the baseline."""

    @property
    def passages_path(self) -> Path:
        """The output of `cut_corpus`."""
        return self.work_directory / "passages"

    @contextmanager
    def open_saved_work(self, file_digests: list[str]) -> Iterator[None]:
        """Decrypt the saved work for the block. Encrypt it afterwards, unless the corpus is known to have no secret."""
        self.work_directory.chmod(0o700)
        cipher = WorkCipher(self.work_directory, file_digests)
        cipher.decrypt_files()
        try:
            yield
        finally:
            if self._may_hold_secrets():
                cipher.encrypt_files()

    def _may_hold_secrets(self) -> bool:
        """Return False only if the saved passages are complete and come from a corpus without secrets."""
        with suppress(UserError, KeyError):
            return bool(files.read_summary(self.passages_path)["secrets"])
        return True

    def cut_corpus(self, corpus: list[Path], stamp: str) -> None:
        """Write the passages of the `corpus` files. `stamp` is the digest of those files and of the allowed text."""
        options = self.options
        settings = CutPassagesSettings(
            reader=options.reader,
            text_only=options.text_only,
            seed=options.seed,
            word_budget=options.budget,
            exclude=options.exclude,
            secret_patterns=options.secret_pattern,
            stamp=stamp,
        )
        runtime = Runtime(local_paths={"corpus": corpus} | ({"allow": options.allow} if options.allow else {}))
        _run_unless_finished(_build_task("cut_passages", settings, {}, self.passages_path, runtime), cut_passages)

    def probe_local_model(self, model: LocalModel) -> None:
        """Add the results of `model` to `subjects`."""
        settings = self._build_settings(model.label).model_copy(
            update={"stamps": [files.hash_json(digests) for digests in model.file_digests]}
        )
        with runner.use_offline_mode():
            self._run_model_stages(settings, model.inputs, load_subject)

    def probe_served_model(self, model: ServedModel, *, is_gated: bool) -> None:
        """Log the number of requests that `model` needs, then add its results to `subjects`.

        If `is_gated`, a pass never rests on the responses of a finished audit, as only a sample of them is checked.
        """
        options = self.options
        with open_endpoint(
            model.url,
            self.work_directory / "responses",
            served_model=model.name,
            key_variable=options.key_variable,
            chat=options.chat,
            system=options.system,
            concurrency=options.concurrency,
            requests_per_minute=options.requests_per_minute,
        ) as subject:
            # A server that loads a directory may name the model by its full path.
            name = subject.service.model
            label = f"{Path(name).name if Path(name).is_absolute() else name} (API)"
            counts = count_requests(subject, self.passages_path, options.stress)
            log.info("Auditing %s takes %s requests: %s", label, f"{sum(counts.values()):,}", format_counts(counts))
            settings = self._build_settings(label)

            def probe_endpoint() -> None:
                endpoint_settings = settings.model_copy(update={"endpoint": subject.validate_cache()})
                self._run_model_stages(endpoint_settings, {}, lambda _: subject)

            finished_cache_time = None if subject.cache.is_interrupted else subject.cache.start_time
            probe_endpoint()
            if is_gated and subject.cache.start_time == finished_cache_time and self._passes_gate():
                log.info("The cached responses pass the gate, so every request is sent again to confirm that")
                subject.cache.clear()
                del self.subjects[settings.model]
                probe_endpoint()

    def _passes_gate(self) -> bool:
        """Return whether the last of `subjects` passes the gate."""
        audit = AuditResults(self.subjects, self.passages_path)
        return decide_verdict(audit, audit.models[-1], self.options.gate).name == "pass"

    def _build_settings(self, label: str) -> ProbeSettings:
        """Return the settings for the model `label`, which gets its position as a suffix if another model has it."""
        options = self.options
        return ProbeSettings(
            model=f"{label} {len(self.subjects) + 1}" if label in self.subjects else label,
            chat=options.chat,
            engine=EngineSettings(precision=options.precision),
            benchmark="audit",
            system=options.system,
            seed=options.seed,
            threshold=ScoringSettings().threshold,
            exhaustive=options.exhaustive,
            bare=True,
        )

    def _run_model_stages(
        self,
        settings: ProbeSettings,
        model_inputs: dict[str, list[Path]],
        create_subject: Callable[[Task[ProbeSettings]], Subject],
    ) -> None:
        """Probe the windows, then run the checks. `create_subject` is called once, and only if there is work."""
        inputs = model_inputs | {"passages": [self.passages_path]}
        baseline_paths = [subject.path for subject in self.subjects.values()][:1]
        name = files.hash_json(settings.model)
        windows_path = self.work_directory / f"model-{name}.parquet"
        check_directory = self.work_directory / f"checks-{name}"
        probe_task = _build_task("probe", settings, inputs | {"before": baseline_paths}, windows_path)
        get_subject = cache(lambda: create_subject(probe_task))
        log_activity(f"Probing {settings.model}")
        _run_unless_finished(probe_task, lambda task: probe_windows(task, get_subject()))
        check_settings = CheckSettings(**dict(settings), stress=self.options.stress)
        check_task = _build_task("check_model", check_settings, inputs | {"before": [windows_path]}, check_directory)
        _run_unless_finished(check_task, lambda task: check_model(task, get_subject()))
        extraction = DiscoverableExtraction(self.options.tries, self.options.certainty)
        self.subjects[settings.model] = AuditStatistics(windows_path, extraction, check_directory)


def _build_task(
    stage: str, settings: SettingsT, inputs: dict[str, list[Path]], output_path: Path, runtime: Runtime | None = None
) -> Task[SettingsT]:
    """Return the task of `stage` that writes `output_path`, and keeps its unfinished work beside it."""
    partial_directory = output_path.with_name(f"{output_path.name}.partial")
    return build_standalone_task(stage, settings, inputs, output_path, partial_directory, runtime)


def _run_unless_finished(task: Task[SettingsT], run_stage: Callable[[Task[SettingsT]], None]) -> None:
    """Call `run_stage`, unless the output of `task` was written from the same settings and inputs."""
    with suppress(UserError):
        if files.read_metadata(task.outputs[0]).items() >= task.identity.items():
            log.info("Reusing the finished %s", _STAGE_LABELS[task.stage])
            return
    run_stage(task)
    files.remove_path(task.partial_directory)
