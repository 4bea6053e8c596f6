"""Trace a stream of outputs against an index, in batches."""

from collections.abc import Iterable, Iterator

from parapo import normalization
from parapo.artifacts.files import JsonObject
from parapo.artifacts.rows.tracing import SpanRow, TracedOutput
from parapo.artifacts.task import batch_by_size
from parapo.index.corpus_index import CorpusIndex
from parapo.index.layout import MIN_SPAN_WORDS
from parapo.sensitive.matching import SecretMatcher, is_guessable
from parapo.sensitive.passwords import is_common_password, is_presented_as_password
from parapo.sources.dropped import Omission, list_omissions
from parapo.sources.readers import replace_surrogates
from parapo.tracing.alignment import Block, find_alignments
from parapo.tracing.logs import LoggedOutput
from parapo.tracing.spans import SpanBuilder, list_word_ranges, mark_quoted_letters
from parapo.tracing.texts import decode_json_escapes, join_strings

_BATCH_CHARACTERS = 2**19
_OUTPUT_OVERHEAD_CHARACTERS = 64


class Tracer:
    """Finds spans in `index`. A span of `min_copy_words` new words is a copy. A run over `max_span` is reported."""

    def __init__(self, index: CorpusIndex, min_copy_words: int, max_span: int | None = None) -> None:
        self._index = index
        self._matcher = SecretMatcher(index.secrets)
        self._min_copy_words = min_copy_words
        self._min_span_words = min(MIN_SPAN_WORDS, min_copy_words, MIN_SPAN_WORDS if max_span is None else max_span + 1)
        self.output_count = 0

    def list_corpus_omissions(self) -> list[JsonObject]:
        """Return the omission of the documents that are too short for a span. It blocks a pass if nothing is left."""
        summary = self._index.manifest["summary"]
        count = summary["short_documents"]
        blocks_pass = (
            count == summary["documents"] and not summary["secrets"] and self._min_span_words == MIN_SPAN_WORDS
        )
        omission = Omission(
            f"{count:,} of {summary['documents']:,} documents",
            f"under {MIN_SPAN_WORDS} words, so matched only for secrets or with a lower --min-words",
            blocks_pass,
        )
        return list_omissions({omission: count}) if count else []

    def trace_outputs(self, outputs: Iterable[LoggedOutput]) -> Iterator[TracedOutput]:
        """Yield the result for each of `outputs` that has a span, and count all of them in `output_count`."""
        for batch in batch_by_size(
            outputs, lambda output: len(output.text) + _OUTPUT_OVERHEAD_CHARACTERS, _BATCH_CHARACTERS
        ):
            texts = [decode_json_escapes(output.text) for output in batch]
            alignments = find_alignments(
                self._index, list(map(normalization.encode_letters, texts)), self._min_span_words
            )
            self.output_count += len(batch)
            for output_index, (output, text) in enumerate(zip(batch, texts, strict=True)):
                if traced := self._trace_output(output, text, alignments.get(output_index, [])):
                    yield traced

    def _trace_output(self, output: LoggedOutput, text: str, alignments: list[list[Block]]) -> TracedOutput | None:
        """Return the spans and secrets in `text`, the decoded text of `output`, or None if it has none."""
        secrets = self._matcher.find(text)
        word_ranges = [list_word_ranges(self._index, blocks) for blocks in alignments]
        word_ranges = [
            ranges for ranges in word_ranges if sum(len(words) for _, words in ranges) >= self._min_span_words
        ]
        if not (secrets or word_ranges):
            return None
        prompt = replace_surrogates(join_strings(output.prompt, output.text))
        output = output._replace(id=replace_surrogates(output.id), text=replace_surrogates(output.text))
        spans: list[SpanRow] = []
        copied_percent = 0.0
        if word_ranges:
            located = normalization.locate_letters(text, per_byte=True)
            is_quoted = mark_quoted_letters(located.letters.encode(), normalization.encode_letters(prompt))
            builder = SpanBuilder(self._index, output, located, is_quoted, self._min_span_words, self._min_copy_words)
            spans, copied_percent = builder.build_spans(word_ranges)
        if secrets:
            supplied_indices = {secret_index for secret_index, _, _ in self._matcher.find(prompt)}
            for secret_index, start, end in secrets:
                kind, value, *_ = self._index.secret_records[secret_index]
                if is_common_password(kind, value) and not is_presented_as_password(
                    prompt + (text[:start] or "\n"), text[end:]
                ):
                    continue
                in_prompt = secret_index in supplied_indices or is_guessable(self._index.secrets[secret_index], prompt)
                spans.append(self._build_secret_span(output, secret_index, start, end, in_prompt))
        spans.sort(key=lambda span: span["output_start"])
        return TracedOutput(spans, copied_percent, prompt) if spans else None

    def _build_secret_span(
        self, output: LoggedOutput, secret_index: int, start: int, end: int, in_prompt: bool
    ) -> SpanRow:
        """Return the span for the index's secret `secret_index`, which is `output.text[start:end]`."""
        secret = self._index.secret_records[secret_index]
        word_count = len(normalization.normalize_words(secret.value))
        return SpanRow(
            output_id=output.id,
            document=secret.document,
            word_count=word_count,
            kind="secret",
            is_copy=not in_prompt,
            in_prompt=in_prompt,
            is_allowed=False,
            new_word_count=0 if in_prompt else word_count,
            longest_run=0,
            similarity=1.0,
            output_start=start,
            output_end=end,
            document_start=secret.start,
            document_end=secret.end,
            output_text=output.text[start:end],
            document_text=secret.value,
            other_documents=[],
            secret_kind=secret.kind,
            location=output.location,
            part=output.part,
        )
