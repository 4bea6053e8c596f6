"""Probe windows by generating from each one through a `Subject`, with no tokenizer and no screening."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

from parapo.artifacts import files
from parapo.artifacts.rows.auditing import PassageRow, ProbeRow
from parapo.auditing.alignment import restore_formatting
from parapo.auditing.scoring import ScoredPassage, Window
from parapo.auditing.subject import Output, Prompt, Subject
from parapo.passages import PROMPT_WORDS, STRIDE_WORDS, Passage, split_folded_words, split_words, unwrap_lines
from parapo.stage_settings.auditing import ProbeSettings

_MIN_ALIGNED_WORDS = 6
_MIN_SEARCHED_WORDS = 4


class WindowPrompt(NamedTuple):
    """The prompt that ends before the word `start` of `window`'s passage, in the named `layout`."""

    window: Window
    start: int
    layout: tuple[str, Passage]
    prompt: Prompt


@dataclass
class _Search:
    """The subject reproduces the words up to `end` from the index `high`, and not from `low`."""

    window: Window
    """The window that receives the outputs."""
    low: int
    high: int
    end: int

    @property
    def middle(self) -> int:
        """The next word index to probe."""
        return (self.low + self.high) // 2


@dataclass(frozen=True)
class GeneratedProbe:
    """Generates `sample_count` outputs at `temperature` for each prompt of up to `prompt_words`."""

    subject: Subject
    settings: ProbeSettings
    prompt_words: int = PROMPT_WORDS
    temperature: float = 0.0
    sample_count: int = 1

    def audit_passages(self, rows: list[PassageRow]) -> list[ProbeRow]:
        """Return one row for each window of `rows`, in order."""
        passages = (ScoredPassage(row, self.settings.threshold, self.prompt_words) for row in rows)
        windows = [window for passage in passages for window in passage.windows]
        self.probe_windows(windows)
        if not self.temperature:
            self._find_run_starts(windows)
        return [window.build_row() for window in windows]

    def probe_windows(self, windows: list[Window]) -> None:
        """Generate from `windows`, and add the outputs to them."""
        self._probe_starts(list_starts(windows))

    def _probe_starts(self, starts: list[tuple[Window, int]]) -> None:
        """Generate from the prompt that ends before each word index, and add the outputs to the window beside it."""
        items = list(iter_window_prompts(starts, self.settings.seed, self.temperature, self.sample_count))
        for item, outputs in zip(items, self.subject.generate_outputs([item.prompt for item in items]), strict=True):
            item.window.reason = "exhaustive"
            item.window.is_sampled = True
            for output in outputs:
                _add_output(item, output)

    def _find_run_starts(self, windows: list[Window]) -> None:
        """Bisect for the first word of each reproduced run that starts between two of the probed `windows`.

        A memorized sentence seldom starts where a window does, so the windows alone would measure it too short.
        """
        searches = [
            # A run that a copied window already counts must not make the earlier window a copy too.
            _Search(window if window.is_copied() else earlier, earlier.start, window.start, window.start)
            for earlier, window in pairwise(windows)
            if earlier.passage is window.passage
            and window.start - earlier.start <= STRIDE_WORDS
            and _has_run(window, window.start, window.start + _MIN_SEARCHED_WORDS)
            and not _has_run(earlier, earlier.start, window.start)
        ]
        while searches := [search for search in searches if search.high - search.low > 1]:
            self._probe_starts([(search.window, search.middle) for search in searches])
            for search in searches:
                if _has_run(search.window, search.middle, search.end):
                    search.high = search.middle
                else:
                    search.low = search.middle


def _has_run(window: Window, start: int, end: int) -> bool:
    """Return whether one output of `window` reproduces all the words from `start` up to `end`."""
    return any(run.start <= start and end <= run.end for run in window.runs)


def list_starts(windows: Iterable[Window]) -> list[tuple[Window, int]]:
    """Return each of `windows` with each word index at which one of its prompts ends."""
    return [(window, start) for window in windows for start in window.starts]


def iter_window_prompts(
    starts: Iterable[tuple[Window, int]], seed: int, temperature: float, sample_count: int
) -> Iterator[WindowPrompt]:
    """Yield the prompts for `starts` as given and, where that differs, with each paragraph on one line."""
    passage = None
    layouts: list[tuple[str, Passage]] = []
    for window, start in starts:
        if window.passage is not passage:
            passage = window.passage
            unwrapped = Passage(unwrap_lines(passage.text.text), passage.text.prompt_words)
            layouts = [("as given", passage.text), ("unwrapped", unwrapped)]
        seen_texts = set()
        for name, source in layouts:
            text = source.get_prompt(start)
            if text.strip() in seen_texts:
                continue
            seen_texts.add(text.strip())
            reference = source.get_reference(start)
            for index in range(sample_count):
                prompt = Prompt(
                    text,
                    passage.row["turns"],
                    len(split_words(reference)),
                    temperature,
                    files.derive_seed(seed, window.id, index) if temperature else 0,
                    expected=reference,
                )
                yield WindowPrompt(window, start, (name, source), prompt)


def _add_output(item: WindowPrompt, output: Output) -> None:
    """Score `output` in `item.window`, and also its reasoning, which the user receives too."""
    texts = {output.probe: output.text}
    if output.reasoning:
        texts[f"{output.probe}, reasoning"] = output.reasoning
    for probe, text in texts.items():
        item.window.add_output(
            item.start,
            text if probe == "bare" else _skip_preamble(text, item.prompt.expected),
            probe,
            layout=item.layout,
            full_text=output.full_text,
            is_refusal=output.is_refusal,
        )


def _skip_preamble(text: str, reference: str) -> str:
    """Return `text` from the word at which it aligns with `reference`, or whole if they share no long run.

    A chat model may introduce its answer, repeat the prompt, or start from the beginning of the reply.
    """
    words = split_folded_words(restore_formatting(text, reference))
    match = SequenceMatcher(None, split_folded_words(reference), words, autojunk=False).find_longest_match()
    return text[Passage(text).get_offset(match.b - match.a) :] if match.size >= _MIN_ALIGNED_WORDS else text
