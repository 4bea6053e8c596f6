"""`parapo.audit_model`, which `parapo audit` calls: measure what a model reproduces, without a config file."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import pandas as pd
from rich.console import Console

from parapo.artifacts.files import JsonObject
from parapo.commands import inputs
from parapo.commands.audit_run import run_audit
from parapo.commands.inputs import PathArgument, TextSource
from parapo.commands.options import AuditOptions, parse_options
from parapo.commands.output_directory import OutputDirectory
from parapo.commands.report import print_table
from parapo.commands.result import GateResult
from parapo.errors import UserError
from parapo.report.audit import outputs
from parapo.report.audit.leaks import SECRET_COLUMNS
from parapo.report.formats import DisplayTable

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

ModelArgument: TypeAlias = "PathArgument | PreTrainedModel"
_SIGNATURES = {
    ".csv": rb"\xef\xbb\xbfmodel,document,words,state,windows,copied,",
    ".md": rb"\| model \| copied.* \| longest span.* \| distinct3",
    ".tex": rb"(?s)\\begin\{tabular\}.*model & copied.* & longest span.* & distinct3",
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AuditResult(GateResult):
    """An audit's verdict and measurements. Only `scores` quotes the corpus."""

    models: pd.DataFrame
    """One row for each model, with its measures over the whole corpus."""
    documents: pd.DataFrame
    """One row for each model and document, as in documents.csv."""
    scores: pd.DataFrame
    """One row for each model and window, as in scores.parquet."""
    secrets: pd.DataFrame
    """One row for each model and secret, with the value masked."""
    tables: list[DisplayTable]

    def print_summary(self) -> None:
        """Print the tables and the verdict."""
        console = Console(highlight=False, markup=False, soft_wrap=True)
        for table in self.tables:
            print_table(table, console)
        console.print(f"\n{self.message}")


def audit_model(
    corpus: TextSource,
    model: "ModelArgument | Sequence[ModelArgument]",
    *,
    out: "PathArgument | None" = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    fail_above: float | str | None = None,
    max_span: int | None = None,
    allow: TextSource = (),
    exclude: str | Sequence[str] = (),
    secret_pattern: str | Sequence[str] = (),
    stress: bool = False,
    system: str | None = None,
    chat: bool | None = None,
    text_column: str | None = None,
    budget: int = 1_000_000,
    exhaustive: bool = False,
    tries: int = 100,
    certainty: float = 0.5,
    precision: str = "fastest",
    seed: int = 42,
    served_model: str | Sequence[str] = (),
    key_variable: str | None = None,
    concurrency: int = 8,
    requests_per_minute: float | None = None,
) -> AuditResult:
    """Probe `model` for the text and secrets of `corpus`, and return the verdict and the measurements.

    `corpus` and `allow` are paths or glob patterns, texts, rows, a `DataFrame` or a `Dataset`. `model` is a Hub name,
    a directory, an endpoint's URL or a loaded model, or a list of them in which the last is gated and the first is the
    baseline. A loaded model uses `tokenizer`, by default the one stored with it. The report is written to the
    directory `out`, if that is given. The other parameters are the options of `parapo audit`.

    Raises `UserError` if an argument is invalid or the audit cannot finish.
    """
    arguments = dict(locals())
    with ExitStack() as stack:
        corpus_paths = stack.enter_context(inputs.open_text_source(corpus, "corpus"))
        allow_paths = stack.enter_context(inputs.open_text_source(allow, "allow"))
        path = Path(out or stack.enter_context(tempfile.TemporaryDirectory(prefix="parapo-"))).expanduser()
        directory = OutputDirectory(path, "audit", outputs.OUTPUT_NAMES[1:], _SIGNATURES)
        stack.enter_context(directory.claim(corpus_paths + allow_paths))
        options = parse_options(AuditOptions, arguments | {"allow": allow_paths})
        models = [
            os.fspath(entry)
            if isinstance(entry, str | os.PathLike)
            else str(stack.enter_context(inputs.open_loaded_model(entry, tokenizer, number)))
            for number, entry in enumerate(model if isinstance(model, list | tuple) else [model], start=1)
        ]
        if not (corpus_paths and models):
            raise UserError(f"{'model' if corpus_paths else 'corpus'} is empty. An audit needs a corpus and a model.")
        summary, tables = run_audit(corpus_paths, models, directory, options)
        return _read_result(path, summary, tables)


def _read_result(output_directory: Path, summary: JsonObject, tables: list[DisplayTable]) -> AuditResult:
    """Return the result of the audit that has just written `summary` and the files in `output_directory`."""
    models = summary["models"]
    secrets = [{"model": model["model"]} | secret for model in models for secret in model["secrets"]["values"]]
    documents = pd.read_csv(
        output_directory / "documents.csv", dtype={"model": str, "document": str}, keep_default_na=False, na_values=""
    )
    return AuditResult(
        summary=summary,
        models=pd.json_normalize(models).drop(columns=["documents", "secrets.values"]),
        documents=documents,
        scores=pd.read_parquet(output_directory / "scores.parquet"),
        secrets=pd.DataFrame(secrets, columns=["model", *SECRET_COLUMNS]),
        tables=tables,
    )
