"""`parapo.trace_outputs`, which `parapo trace` calls: find a corpus's text and secrets in logged outputs."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from parapo.artifacts import files
from parapo.artifacts.progress import log_activity
from parapo.artifacts.rows.tracing import SpanRow
from parapo.commands.inputs import PathArgument, TextSource, open_text_source
from parapo.commands.options import GateOptions, parse_options
from parapo.commands.output_directory import OutputDirectory
from parapo.commands.result import GateResult
from parapo.config.settings import Count
from parapo.errors import UserError
from parapo.index.corpus_index import CorpusIndex
from parapo.report.provenance import AuditProvenance
from parapo.report.trace import outputs as report
from parapo.report.trace.statistics import TraceStatistics
from parapo.sources.dropped import format_omissions, list_omissions
from parapo.sources.resolution import list_source_files
from parapo.tracing.logs import LogReader
from parapo.tracing.tracer import Tracer

if TYPE_CHECKING:
    from pandas import DataFrame


class TraceOptions(GateOptions):
    """The options of `parapo trace`."""

    min_words: Count
    output_column: str | None
    prompt_column: str | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TraceResult(GateResult):
    """A trace's verdict and spans. Only `spans` quotes the corpus."""

    _parquet: pa.Buffer

    @cached_property
    def spans(self) -> "DataFrame":
        """The rows of spans.parquet."""
        return pq.read_table(pa.BufferReader(self._parquet)).to_pandas()


def trace_outputs(
    outputs: TextSource,
    index_directory: PathArgument,
    out: "PathArgument | None" = None,
    *,
    fail_above: float | str | None = None,
    max_span: int | None = None,
    min_words: int = 20,
    output_column: str | None = None,
    prompt_column: str | None = None,
) -> TraceResult:
    """Find the text and secrets of the index in `index_directory` in `outputs`, and return the verdict and spans.

    `outputs` is paths or glob patterns, texts, rows, a `DataFrame` or a `Dataset`. The report is written to the
    directory `out`, if that is given. The other parameters are the options of `parapo trace`.

    Raises `UserError` if an argument is invalid, the index is damaged or there is no output.
    """
    arguments = dict(locals())
    index_path = Path(index_directory).expanduser()
    with ExitStack() as stack:
        log_paths = stack.enter_context(open_text_source(outputs, "outputs"))
        path = Path(out or stack.enter_context(tempfile.TemporaryDirectory(prefix="parapo-"))).expanduser()
        if path.resolve().is_relative_to(index_path.resolve()):
            raise UserError(f"--out {path} is inside --index {index_path}. Give another --out.")
        stack.enter_context(OutputDirectory(path, "trace", report.OUTPUT_NAMES, {}).claim(log_paths))
        options = parse_options(TraceOptions, arguments)
        log_activity("Verifying the index")
        index = CorpusIndex(index_path)
        log_activity("Tracing the outputs")
        reader = LogReader(options.output_column, options.prompt_column)
        tracer = Tracer(index, options.min_words, options.gate.max_span)
        statistics = TraceStatistics(options.gate)
        with files.open_row_writer(path / report.SPANS_NAME, SpanRow, {"stage": "trace", "summary": {}}) as append_span:
            logged_outputs = reader.read_outputs(list_source_files([], log_paths, include_hidden=True))
            for traced in tracer.trace_outputs(logged_outputs):
                statistics.add_output(traced)
                for span in traced.spans:
                    append_span(span)
            omissions = list_omissions(reader.omissions)
            if not tracer.output_count and not any(omission["blocks_pass"] for omission in omissions):
                raise UserError(f"There is no output to trace.{format_omissions(omissions)} Check --output-column.")
        provenance = AuditProvenance(
            command=["parapo", "trace", *map(str, log_paths), *options.list_arguments(index=index_path, out=out)],
            corpus_digest=files.hash_json(index.manifest["files"]),
            model_digests={},
        )
        corpus = index.manifest["summary"]
        corpus["not_scanned"] += tracer.list_corpus_omissions()
        scope = report.TraceScope(
            tracer.output_count, sorted(reader.output_fields), omissions, dict(corpus), index.secrets
        )
        summary = report.write_trace_outputs(path, statistics, scope, provenance)
        return TraceResult(
            summary=summary,
            _parquet=pa.py_buffer((path / report.SPANS_NAME).read_bytes()),
        )
