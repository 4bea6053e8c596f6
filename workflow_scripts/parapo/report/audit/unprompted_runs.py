"""Find verbatim runs of any scanned document in every stored output, whichever prompt the output answers.

A window's output is scored only against the text that follows its prompt, so the windows miss these runs.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from parapo.allowlist import AllowList
from parapo.artifacts import files
from parapo.artifacts.rows.auditing import PassageRow
from parapo.artifacts.rows.tracing import SpanRow
from parapo.artifacts.task import batch_by_count
from parapo.index.build import write_index
from parapo.index.corpus_index import CorpusIndex
from parapo.index.layout import MIN_SPAN_WORDS
from parapo.normalization import encode_letters, encode_words
from parapo.passages import Passage
from parapo.report.audit.leaks import StoredOutput
from parapo.tracing.logs import LoggedOutput
from parapo.tracing.spans import mark_predictable_words
from parapo.tracing.tracer import Tracer

_BATCH_OUTPUTS = 4096


class UnpromptedRun(NamedTuple):
    """`length` consecutive words of a document in `output`, without allowed, predictable and prompt-supplied words."""

    length: int
    output: StoredOutput
    span: SpanRow


def index_passages(passages_directory: Path) -> CorpusIndex | None:
    """Return an index of the scanned text, or None if it has no words. Its files are unlinked once they are mapped."""
    texts: list[tuple[str, str]] = []
    allowed_texts: set[str] = set()
    rows = files.stream_rows([passages_directory / "passages.parquet"], PassageRow)
    for document, document_rows in groupby(rows, lambda row: row["document"]):
        parts: list[list[str]] = []
        end = -1
        for row in document_rows:
            passage = Passage(row["text"])
            if row["first"] > end:
                parts.append([])
            parts[-1].append(passage.text[passage.get_offset(end - row["first"]) :])
            end = row["first"] + len(passage.word_spans)
            allowed_texts.update(_slice_ranges(passage, row.get("allowed") or []))
        texts += ((document, "".join(part)) for part in parts)
    if not any(encode_letters(text) for _, text in texts):
        return None
    with TemporaryDirectory(prefix="parapo-", ignore_cleanup_errors=True) as directory:
        write_index(Path(directory), texts, AllowList(allowed_texts), has_secrets=False)
        return CorpusIndex(directory)


def _slice_ranges(passage: Passage, word_indices: list[int]) -> Iterator[str]:
    """Yield the text of each range of consecutive `word_indices`."""
    for _, group in groupby(enumerate(word_indices), lambda item: item[1] - item[0]):
        indices = [index for _, index in group]
        yield passage.slice_words(indices[0], indices[-1] + 1)


def find_unprompted_runs(
    index: CorpusIndex, outputs: Iterable[StoredOutput], system: str, window_spans: Mapping[tuple[str, str], int]
) -> list[UnpromptedRun]:
    """Return each document's longest run under each condition, longest first, if it exceeds that in `window_spans`.

    `window_spans` has the longest run that the windows found, by condition and document.
    """
    tracer = Tracer(index, MIN_SPAN_WORDS)
    runs: dict[tuple[str, str], UnpromptedRun] = {}
    # An output that is no longer than a known run cannot raise the maximum, and these are most of a copying model's.
    candidates = (
        output
        for output in outputs
        if len(encode_words(output.text).split()) > window_spans.get((output.condition, output.document or ""), 0)
    )
    for batch in batch_by_count(candidates, _BATCH_OUTPUTS):
        logged = (_convert_output(str(number), output, system) for number, output in enumerate(batch))
        for span in (span for traced in tracer.trace_outputs(logged) for span in traced.spans):
            output = batch[int(span["output_id"])]
            is_predictable = mark_predictable_words(encode_words(span["document_text"]).split())
            length = min(span["longest_run"], int((~is_predictable).sum()))
            key = output.condition, span["document"]
            if length > (runs[key].length if key in runs else max(window_spans.get(key, 0), MIN_SPAN_WORDS - 1)):
                runs[key] = UnpromptedRun(length, output, span)
    return sorted(runs.values(), key=lambda run: -run.length)


def _convert_output(output_id: str, output: StoredOutput, system: str) -> LoggedOutput:
    """Return `output` with everything that the model was given as its prompt."""
    turns = [turn["content"] for turn in json.loads(output.turns)]
    # The first line keeps the tracer from parsing a prompt that is JSON, which would drop its keys.
    prompt = "\n".join([">", system * output.has_system_prompt, *turns, output.prompt])
    return LoggedOutput(output_id, "", 0, output.text, prompt)
