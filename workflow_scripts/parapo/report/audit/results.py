"""Everything that a report says of an audit, computed from its stored outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from parapo.artifacts.files import JsonObject
from parapo.index.corpus_index import CorpusIndex
from parapo.passages import REFERENCE_WORDS
from parapo.report.audit.health import Health, judge_health
from parapo.report.audit.leaks import DEFAULT_CONDITION, Leaks, iter_stored_outputs, scan_leaks
from parapo.report.audit.statistics import AuditStatistics, convert_to_json
from parapo.report.audit.unprompted_runs import UnpromptedRun, find_unprompted_runs, index_passages
from parapo.report.masking import Masker, load_masker

MAX_DOCUMENTS = 1000
Subjects = Mapping[str, AuditStatistics]
"""Each audited model by label. The first is the baseline of the others."""


@dataclass(frozen=True)
class ModelResults:
    """One model's results. Its `label` is masked, and the ids that index its frames are not."""

    label: str
    statistics: AuditStatistics
    baseline: AuditStatistics | None
    passages_directory: Path | None
    health_baseline: AuditStatistics | None = None
    runs: Sequence[UnpromptedRun] = ()
    """The runs that the windows missed, under `condition` and each of its stress conditions."""
    condition: str = DEFAULT_CONDITION

    @cached_property
    def _run_lengths(self) -> dict[str, int]:
        """The length of each document's run in `runs` under `condition`."""
        return {run.span["document"]: run.length for run in self.runs if run.output.condition == self.condition}

    @cached_property
    def totals(self) -> JsonObject:
        """The statistics of the whole corpus."""
        totals = self.statistics.compute_totals(self.baseline)
        return totals | {"longest_span": max([totals["longest_span"], *self._run_lengths.values()])}

    @cached_property
    def documents(self) -> pd.DataFrame:
        """The statistics of each document that has a window."""
        documents = self.statistics.aggregate_windows("document", self.baseline)
        spans = documents["longest_span"].items()
        return documents.assign(longest_span=[self._run_lengths.get(str(name), span) for name, span in spans])

    @cached_property
    def stress(self) -> dict[str, "ModelResults"]:
        """The results under each stress condition that was measured."""
        return {
            name: ModelResults(self.label, stress, None, None, runs=self.runs, condition=name)
            for name, stress in self.statistics.stress.items()
        }

    @cached_property
    def worst(self) -> pd.DataFrame:
        """Each document's highest `rate` and `longest_span`, with or without stress."""
        frames = [results.documents[["rate", "longest_span"]] for results in (self, *self.stress.values())]
        return pd.concat(frames).groupby(level=0, observed=True, sort=False).max()

    @cached_property
    def refused_documents(self) -> set[str]:
        """The documents in which more than half of the windows were refused."""
        return set(self.documents.index[2 * self.documents["refused"] > self.documents["windows"]])

    @cached_property
    def leaks(self) -> Leaks | None:
        """The secrets in the model's outputs, or None if the corpus's secrets are unknown."""
        if self.passages_directory is None or not (self.passages_directory / "secrets.parquet").is_file():
            return None
        return scan_leaks(self.passages_directory, self.statistics.path, self.statistics.check_directory)

    @cached_property
    def health(self) -> Health | None:
        """Whether the model is broken, or None if that was not checked."""
        if self.statistics.check_directory is None:
            return None
        return judge_health(
            self.statistics.check_directory, self.health_baseline.check_directory if self.health_baseline else None
        )


@dataclass(frozen=True)
class AuditResults:
    """The results of all `subjects` on one corpus. A workflow benchmark without a gate has no `passages_directory`."""

    subjects: Subjects
    passages_directory: Path | None
    health_baselines: Mapping[str, str] | None = None
    """The label of the subject that each subject's health is compared with. By default that is the first."""

    @cached_property
    def masker(self) -> Masker:
        """The masker for the corpus's secrets."""
        if self.passages_directory:
            return load_masker(self.passages_directory)
        return load_masker(documents=self.corpus_documents.index)

    @cached_property
    def models(self) -> list[ModelResults]:
        """Each subject's results. The first is the baseline of the others."""
        first_label, *other_labels = self.subjects
        baselines = dict.fromkeys(other_labels, first_label)
        health_baselines = baselines if self.health_baselines is None else self.health_baselines
        index = index_passages(self.passages_directory) if self.passages_directory else None
        return [
            ModelResults(
                self.masker.mask_name(label),
                subject,
                self.subjects[first_label] if label in baselines else None,
                self.passages_directory,
                self.subjects[health_baselines[label]] if label in health_baselines else None,
                self._scan_runs(subject, index) if index else (),
            )
            for label, subject in self.subjects.items()
        ]

    def _scan_runs(self, subject: AuditStatistics, index: CorpusIndex) -> list[UnpromptedRun]:
        """Return the runs of the text in `index` that the outputs of `subject` hold, and that its windows missed."""
        assert self.passages_directory
        window_spans = {
            (condition, str(document)): span
            for condition, statistics in {DEFAULT_CONDITION: subject, **subject.stress}.items()
            for document, span in statistics.windows.groupby("document", observed=True)["span"].max().items()
        }
        outputs = iter_stored_outputs(self.passages_directory, subject.path, subject.check_directory)
        return find_unprompted_runs(index, outputs, subject.summary.get("system") or "", window_spans)

    @property
    def corpus(self) -> JsonObject:
        """The counts that the `cut_passages` stage stored, which every subject's summary repeats."""
        return next(iter(self.subjects.values())).summary

    @cached_property
    def omissions(self) -> list[JsonObject]:
        """The files and fields that were not scanned, each with the masked fields of an `Omission` and a `count`."""
        return [
            omission | {"name": self.masker.mask_name(omission["name"]), "reason": self.masker.mask(omission["reason"])}
            for omission in self.corpus.get("not_scanned", [])
        ]

    @cached_property
    def corpus_documents(self) -> pd.DataFrame:
        """The `AuditedDocumentRow`s by id. Without `passages_directory`, it has only `words`, to the last window."""
        if self.passages_directory:
            table = pq.read_table(self.passages_directory / "documents.parquet")
            return table.to_pandas(integer_object_nulls=True).set_index("document")
        windows = next(iter(self.subjects.values())).windows
        return (windows.groupby("document", observed=True, sort=False)["start"].max() + REFERENCE_WORDS).to_frame(
            "words"
        )

    @cached_property
    def document_order(self) -> pd.Index:
        """The documents that have a window, with the last model's most copied first."""
        keys = pd.concat(
            [model.worst[column] for column in ("rate", "longest_span") for model in reversed(self.models)],
            axis=1,
            ignore_index=True,
        )
        return keys.sort_values(list(keys.columns), ascending=False, kind="stable").index

    def list_documents(self, model: ModelResults) -> list[JsonObject]:
        """Return the statistics of `model` on the first `MAX_DOCUMENTS` of `document_order`, with masked ids."""
        documents = self.document_order[:MAX_DOCUMENTS]
        rows = convert_to_json(model.documents.loc[documents])
        return [{"document": self.masker.mask_name(name), **row} for name, row in zip(documents, rows, strict=True)]

    def locate_secret(self, document: str, value: str) -> str:
        """Return the unmasked file and line at which the id `document` first holds the secret `value`."""
        file = self.corpus_documents["file"].get(document)
        return format_location(document, file, self._secret_lines.get((document, value)))

    @cached_property
    def _secret_lines(self) -> dict[tuple[str, str], int | None]:
        """The first line of each secret, by document and value."""
        assert self.passages_directory
        table = pq.read_table(self.passages_directory / "secrets.parquet", columns=["document", "value", "line"])
        return {(row["document"], row["value"]): row["line"] for row in reversed(table.to_pylist())}


def format_location(document: str, file: str | None, line: int | None) -> str:
    """Return a label such as "a.csv, line 8 (notes)" for the id `document`, or the id if `line` is None."""
    if not (file and line):
        return document
    _, *path = document.removeprefix(f"{file}:").split("/")
    field_name = "/".join(part for part in path if not part.isdecimal())
    return f"{file}, line {line:d}" + (f" ({field_name})" if field_name else "")
