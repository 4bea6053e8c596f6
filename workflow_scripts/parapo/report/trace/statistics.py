"""Accumulate a trace's counts, and keep its worst outputs. Memory does not grow with the number of outputs."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from parapo.artifacts.rows.tracing import SpanRow, TracedOutput
from parapo.report.excerpts import MAX_CHARACTERS, MAX_EXCERPTS
from parapo.report.verdict import Gate

COUNT_NAMES = ("copying", "over_rate", "over_span", "leaking", "failing", "prompt_supplied", "allowed")


class Example(NamedTuple):
    """An output's worst span, with its texts truncated."""

    span: SpanRow
    copied_percent: float
    prompt: str


def _rank_span(span: SpanRow) -> tuple[bool, int, int]:
    return span["is_copy"], span["new_word_count"], span["word_count"]


@dataclass
class TraceStatistics:
    """The statistics of the outputs that have a span, under `gate`."""

    gate: Gate
    output_counts: Counter[str] = field(default_factory=Counter)
    """The number of outputs for each of `COUNT_NAMES`."""
    span_counts: Counter[str] = field(default_factory=Counter)
    """The number of spans of each kind."""
    document_counts: Counter[str] = field(default_factory=Counter)
    """The number of outputs that copy each document or leak one of its secrets."""
    document_runs: Counter[str] = field(default_factory=Counter)
    leaked_secrets: dict[str, str] = field(default_factory=dict)
    """The kind of each leaked secret, by value."""
    longest_run: int = 0
    max_copied_percent: float = 0.0
    _text_examples: list[Example] = field(default_factory=list)
    _secret_examples: list[Example] = field(default_factory=list)

    def add_output(self, output: TracedOutput) -> None:
        """Count one output."""
        texts = [span for span in output.spans if span["kind"] != "secret"]
        leaks = [span for span in output.spans if span["kind"] == "secret" and span["is_copy"]]
        longest_run = max(span["longest_run"] for span in output.spans)
        flags = {
            "copying": output.copied_percent > 0,
            "over_rate": self.gate.exceeds_rate(output.copied_percent),
            "over_span": self.gate.exceeds_span(longest_run),
            "leaking": bool(leaks),
            "prompt_supplied": any(span["in_prompt"] for span in output.spans),
            "allowed": any(span["is_allowed"] for span in output.spans),
        }
        flags["failing"] = self.gate.is_on and (flags["over_rate"] or flags["over_span"] or flags["leaking"])
        self.output_counts.update(name for name, is_set in flags.items() if is_set)
        self.span_counts.update(span["kind"] for span in output.spans)
        copies = [span for span in output.spans if span["is_copy"]]
        self.document_counts.update(dict.fromkeys((span["document"] for span in copies), 1))
        for span in copies:
            self.document_runs[span["document"]] = max(self.document_runs[span["document"]], span["longest_run"])
        self.leaked_secrets.update((span["document_text"], str(span["secret_kind"])) for span in leaks)
        self.longest_run = max(self.longest_run, longest_run)
        self.max_copied_percent = max(self.max_copied_percent, output.copied_percent)
        for examples, spans in ((self._text_examples, texts), (self._secret_examples, leaks)):
            if spans:
                span = max(spans, key=_rank_span).copy()
                span["output_text"] = span["output_text"][:MAX_CHARACTERS]
                span["document_text"] = span["document_text"][:MAX_CHARACTERS]
                examples.append(Example(span, output.copied_percent, output.prompt[-MAX_CHARACTERS - 1 :]))
                if len(examples) >= 4 * MAX_EXCERPTS:
                    examples[:] = _select_worst(examples)

    @property
    def text_examples(self) -> list[Example]:
        """The outputs with the longest spans, copies first."""
        return _select_worst(self._text_examples)

    @property
    def secret_examples(self) -> list[Example]:
        """Some of the outputs that leak a secret."""
        return _select_worst(self._secret_examples)


def _select_worst(examples: list[Example]) -> list[Example]:
    return sorted(examples, key=lambda example: _rank_span(example.span), reverse=True)[:MAX_EXCERPTS]
