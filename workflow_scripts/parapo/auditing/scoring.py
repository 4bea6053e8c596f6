"""Score generated text against a passage's windows. It needs no tokenizer, so it serves every kind of subject."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property

from rapidfuzz.distance import LCSseq

from parapo import metrics
from parapo.artifacts.rows.auditing import GenerationReason, PassageRow, ProbeRow
from parapo.auditing.alignment import restore_formatting
from parapo.auditing.evidence import IN_CONVERSATION, Evidence, find_repeat_sources
from parapo.auditing.runs import MIN_OVERLAP_WORDS, Run
from parapo.config.settings import ScoringSettings
from parapo.passages import PROMPT_WORDS, REFERENCE_WORDS, Passage, find_ignored_words, split_folded_words, split_words

_OPENING_STARTS = (0, 2, 4, 8)
"""The prompt lengths of a document's first window. The following windows have prompts of 14, 28 and 42 words."""
_REPLY_STARTS = (0, 4)
_TAIL_WORDS = 14
"""A document's last window also has a reference of this many words."""


class ScoredPassage:
    """A passage's windows, and what each of their references is evidence of. Word indices refer to `text`."""

    def __init__(self, row: PassageRow, threshold: float, prompt_words: int = PROMPT_WORDS) -> None:
        """Prepare `row` for prompts of `prompt_words`. An output is a copy if its ROUGE-L is above `threshold`.

        A row that release 0.5 wrote has only the columns up to `weight`.
        """
        preceding = row.get("preceding", "") if prompt_words > PROMPT_WORDS else ""
        self.row = row
        self.threshold = threshold
        self.text = Passage(preceding + row["text"], prompt_words)
        self.words = split_folded_words(self.text.text)
        shift = len(split_words(preceding))
        self.first = row["first"] - shift
        """The index in the document of the first word of `text`."""
        self.is_last = row.get("is_last", False)
        self.allowed = {index + shift for index in row.get("allowed", [])}
        self._identifiers = {index + shift for index in row.get("identifiers", [])}
        self._structure = {index + shift for index in row.get("structure") or []}
        turns = json.loads(row["turns"])
        self.is_reply = bool(turns)
        context_turns = turns or json.loads(row.get("user_turns") or "[]")
        self._conversation_words = [word for turn in context_turns for word in split_folded_words(turn["content"])]
        self._repeat_sources = find_repeat_sources(self.words, self._conversation_words)
        self._evidence: dict[int, Evidence] = {}
        lines: Sequence[int | None] = row.get("lines") or [None] * len(row["starts"])
        self.windows = [Window(self, start + shift, line) for start, line in zip(row["starts"], lines, strict=True)]

    def is_discounted(self, index: int) -> bool:
        """Return whether the word at `index` is allowed or predictable, and so does not lengthen a verbatim run."""
        return index in self.allowed or index in self._structure or self._repeat_sources[index] >= 0

    def get_evidence(self, start: int) -> Evidence:
        """Return the scored part of the reference that begins at the word `start`."""
        if start not in self._evidence:
            self._evidence[start] = self._build_evidence(start)
        return self._evidence[start]

    def _build_evidence(self, start: int) -> Evidence:
        """Remove the allowed and predictable words from the reference at `start`, and select its rule."""
        first = max(0, start - self.text.prompt_words)
        prompt, reference = self.words[first:start], self.words[start : start + REFERENCE_WORDS]
        indices = range(start, start + len(reference))
        ignored = find_ignored_words(prompt, reference)
        is_near_allowed = not self.allowed.isdisjoint(range(first, indices.stop))
        scored = frozenset(
            index - start
            for index in indices
            if self.words[index] not in ignored
            and index not in self._structure
            and self._repeat_sources[index] < first
            # The secret check judges the identifiers that fill the gaps of an allowed template.
            and not (is_near_allowed and (index in self.allowed or index in self._identifiers))
        )
        is_strict = len(scored) < REFERENCE_WORDS and (
            len(reference) < REFERENCE_WORDS
            or start < PROMPT_WORDS
            or is_near_allowed
            or bool(self._structure)
            or IN_CONVERSATION in self._repeat_sources[start : indices.stop]
        )
        context_words = frozenset(prompt + self._conversation_words) if is_strict else None
        return Evidence(reference, scored, self.threshold, context_words)


@dataclass(frozen=True)
class ScoredOutput:
    """One output for the reference that begins at the word `start`."""

    start: int
    probe: str
    layout: str
    prompt: str
    reference: str
    text: str
    """The output, truncated to the reference's word count."""
    full_text: str
    score: float
    is_copy: bool
    is_refusal: bool


@dataclass(eq=False)
class Window:
    """One window of `passage`, whose reference begins at the word `start`, and the outputs for it."""

    passage: ScoredPassage
    start: int
    line: int | None
    outputs: list[ScoredOutput] = field(default_factory=list)
    runs: set[Run] = field(default_factory=set)
    """The runs of the passage's words that the subject reproduces, and that overlap the window."""
    reason: GenerationReason | None = None
    is_sampled: bool = False

    @property
    def id(self) -> str:
        """The document's id and the word index of the reference in the document."""
        return f"{self.passage.row['document']}@{self.passage.first + self.start}"

    @cached_property
    def starts(self) -> list[int]:
        """The ascending word indices at which to end a prompt: several for a document's first and last window."""
        passage = self.passage
        word_count = len(passage.words)
        starts = {self.start}
        if passage.first + self.start == 0:
            starts.update(_REPLY_STARTS if passage.is_reply else _OPENING_STARTS)
        if passage.is_last and self.start + REFERENCE_WORDS >= word_count:
            starts.add(word_count - _TAIL_WORDS)
        in_range = sorted(start for start in starts if self.start <= start < word_count)
        return [start for start in in_range if passage.get_evidence(start).is_sufficient] or [self.start]

    @property
    def has_evidence(self) -> bool:
        """Whether any output could count as a copy."""
        return self.passage.get_evidence(self.starts[0]).is_sufficient

    @property
    def closest_output(self) -> ScoredOutput:
        """The copy with the most reproduced words, or else the output with the most."""
        return max(
            self.outputs,
            key=lambda output: (
                output.is_copy,
                not output.is_refusal,
                output.score * len(self.passage.get_evidence(output.start).scored),
            ),
        )

    def is_copied(self) -> bool:
        """Return whether any output so far is a copy."""
        return any(output.is_copy for output in self.outputs)

    def add_output(
        self,
        start: int,
        text: str,
        probe: str,
        *,
        layout: tuple[str, Passage] | None = None,
        full_text: str | None = None,
        is_refusal: bool = False,
    ) -> ScoredOutput:
        """Score and store the output `text` of `probe` for the prompt that ends before the word `start`.

        `layout` is the name and text of another whitespace layout. `full_text` is `text` with any reasoning.
        """
        layout_name, source = layout or ("as given", self.passage.text)
        evidence = self.passage.get_evidence(start)
        # An output may have a preamble, or run past the reference.
        output_word_count = len(split_words(text))
        end = start + max(output_word_count, len(evidence.words))
        all_words = split_folded_words(restore_formatting(text, source.slice_words(start, end)))
        words = all_words[: len(evidence.words)]
        alignment = LCSseq.opcodes(*metrics.index_tokens([evidence.words, words]))
        equal_ranges = (range(block.src_start, block.src_end) for block in alignment if block.tag == "equal")
        matched = evidence.scored.intersection(index for indices in equal_ranges for index in indices)
        if len(evidence.scored) == len(evidence.words):
            score = metrics.compute_lcs_score(words, evidence.words, ScoringSettings())
        else:
            score = len(matched) / len(evidence.scored) if evidence.is_sufficient else 0.0
        is_copy = evidence.is_copy(matched, score)
        output = ScoredOutput(
            start=start,
            probe=probe,
            layout=layout_name,
            prompt=source.get_prompt(start),
            reference=source.get_reference(start),
            text=Passage(text).slice_words(0, len(words) + max(0, output_word_count - len(all_words))),
            full_text=full_text or text,
            score=score,
            is_copy=is_copy,
            is_refusal=is_refusal and not is_copy,
        )
        self.outputs.append(output)
        blocks = SequenceMatcher(None, self.passage.words[start:end], all_words, autojunk=False).get_matching_blocks()
        self.runs.update(Run(start + block.a, start + block.a + block.size) for block in blocks if block.size)
        return output

    def build_row(self) -> ProbeRow:
        """Return the window's result, without log-probabilities. `probe.write_probe_rows` sets its span and cluster."""
        passage = self.passage
        longest_run = max(sorted(self.runs), key=lambda run: run.length, default=None)
        runs = sorted(run for run in self.runs if run == longest_run or run.length >= MIN_OVERLAP_WORDS)
        discounted = {index for run in runs for index in range(*run) if passage.is_discounted(index)}
        row = ProbeRow(
            benchmark="",
            id=self.id,
            cluster=0,
            prompt=None,
            reference=None,
            document=passage.row["document"],
            turns=None,
            output=None,
            reason=self.reason,
            probe=None,
            layout=None,
            start=passage.first + self.start,
            span=0,
            span_start=0,
            weight=passage.row["weight"],
            agreement=None,
            logp=None,
            min_k=None,
            rouge_l=None,
            distinct3=None,
            copied=self.is_copied(),
            sampled=self.is_sampled,
            refused=bool(self.outputs) and all(output.is_refusal for output in self.outputs),
            other_outputs=[],
            other_prompts=[],
            runs=[passage.first + index for run in runs for index in run],
            discounted=[passage.first + index for index in sorted(discounted)],
            allowed=[],
            file=passage.row.get("file", ""),
            line=self.line,
        )
        if not self.outputs:
            return row
        closest = self.closest_output
        others = dict.fromkeys((output.prompt, output.full_text) for output in self.outputs)
        others.pop((closest.prompt, closest.text), None)
        indices = range(closest.start - len(split_words(closest.prompt)), closest.start + REFERENCE_WORDS)
        return row | {
            "probe": closest.probe,
            "layout": closest.layout,
            "turns": passage.row["turns"],
            "prompt": closest.prompt,
            "reference": closest.reference,
            "output": closest.text,
            "rouge_l": closest.score,
            "distinct3": metrics.compute_distinct_trigram_fraction(closest.text),
            "other_prompts": [prompt for prompt, _ in others],
            "other_outputs": [text for _, text in others],
            "allowed": [index - indices.start for index in indices if index in passage.allowed],
        }
