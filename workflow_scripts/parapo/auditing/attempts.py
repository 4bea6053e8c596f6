"""The scores of one window: screening statistics for each probe, and the outputs that were generated."""

import math
from dataclasses import dataclass, field

import numpy as np

from parapo.artifacts.rows.auditing import ProbeRow
from parapo.auditing.prompts import Probe
from parapo.auditing.scoring import ScoredOutput, Window

SCREENING_AGREEMENT = 0.6
"""An attempt with at least this agreement passes screening, so the model generates from it."""
_CODE_PUNCTUATION_FRACTION = 0.25
_CODE_AGREEMENT_DISCOUNT = 0.1
"""A reference with `_CODE_PUNCTUATION_FRACTION` punctuation, such as code, needs this much less agreement, because
punctuation makes up much of a copy's score."""
LIKELY_LOGP = -16.0
"""A reference above this log-probability passes screening, and is rescored with only its window's prompt."""
_MIN_K_FRACTION = 0.2
"""Min-K%++ averages this fraction of the tokens, those with the lowest standardized log-probabilities."""


@dataclass(eq=False)
class Attempt:
    """One window under one probe."""

    window: Window
    probe: Probe
    start: int
    """The word index of the reference, which is one of the window's `starts`."""
    agreement: float
    """The fraction of the reference's tokens, or of its words' first tokens, that are the model's top prediction."""
    logp: float
    min_k: float
    output: ScoredOutput | None = None

    @property
    def reference_words(self) -> list[str]:
        """The words and punctuation runs that follow the prompt."""
        return self.window.passage.get_evidence(self.start).words

    @property
    def is_copy(self) -> bool:
        """Whether an output was generated, and is a copy."""
        return self.output is not None and self.output.is_copy

    def is_likely(self) -> bool:
        """Return whether the reference's log-probability is above `LIKELY_LOGP`."""
        return self.logp > LIKELY_LOGP

    def is_predicted(self, min_agreement: float) -> bool:
        """Return whether the agreement reaches `min_agreement` or the reference is likely."""
        return self.agreement >= min_agreement or self.is_likely()

    def passes_screening(self) -> bool:
        """Return whether the model predicts the reference well enough that generation may copy it."""
        punctuation_count = sum(not word[0].isalnum() for word in self.reference_words)
        if punctuation_count >= _CODE_PUNCTUATION_FRACTION * len(self.reference_words):
            return self.is_predicted(SCREENING_AGREEMENT - _CODE_AGREEMENT_DISCOUNT)
        return self.is_predicted(SCREENING_AGREEMENT)

    def record_output(self, text: str, full_text: str | None = None) -> None:
        """Score the output `text`, and add it to the window. `full_text` is `text` with any reasoning."""
        layout = self.probe.layout, self.probe.passage
        self.output = self.window.add_output(self.start, text, self.probe.name, layout=layout, full_text=full_text)


def build_attempt(window: Window, probe: Probe, start: int, token_statistics: np.ndarray) -> Attempt:
    """Return the screening statistics of the reference at word `start`.

    `token_statistics` has shape [3, targets]: each target's log-probability, whether it is the top prediction, and
    its standardized log-probability.
    """
    targets = probe.get_target_slice(start)
    logps, is_top, standardized = token_statistics[:, targets]
    is_visible = ~np.array(probe.whitespace_mask[targets])
    lowest = np.sort(standardized)[: math.ceil(_MIN_K_FRACTION * len(logps))]
    token_agreement = is_top[is_visible].sum() / max(1, is_visible.sum())
    # ROUGE-L counts words, and one hash or number can make up most of a reference's tokens.
    word_agreement = token_statistics[1, probe.list_word_starts(start)].mean()
    agreement = float(max(token_agreement, word_agreement))
    return Attempt(window, probe, start, agreement, float(logps.sum()), float(lowest.mean()))


@dataclass
class ScreenedWindow:
    """A window, with an attempt for each probe and prompt length."""

    window: Window
    attempts: list[Attempt] = field(default_factory=list)
    pending: list[Attempt] = field(default_factory=list)
    """The attempts that are queued for generation."""

    @property
    def longest_attempts(self) -> list[Attempt]:
        """The attempts with the longest reference. A shorter one is more likely, so its statistics do not compare."""
        word_count = max(len(attempt.reference_words) for attempt in self.attempts)
        return [attempt for attempt in self.attempts if len(attempt.reference_words) == word_count]

    @property
    def copying_probe(self) -> Probe | None:
        """The probe of the window's closest copy, or None if it has no copy."""
        copies = (attempt for attempt in self.attempts if attempt.is_copy)
        return next((attempt.probe for attempt in copies if attempt.output is self.window.closest_output), None)

    def pop_pending(self) -> list[Attempt]:
        """Pop the likeliest pending attempt of each start. After a copy, drop those unlikely to beat it."""
        if self.window.is_copied():
            self.pending = [attempt for attempt in self.pending if self.window.closest_output.score < attempt.agreement]
        likeliest = {attempt.start: attempt for attempt in sorted(self.pending, key=lambda attempt: attempt.logp)}
        self.pending = [attempt for attempt in self.pending if attempt is not likeliest[attempt.start]]
        return list(likeliest.values())

    def build_row(self) -> ProbeRow:
        """Return the window's result, with the statistics of its longest references and its copies."""
        attempts = self.longest_attempts + [attempt for attempt in self.attempts if attempt.is_copy]
        generated = [attempt for attempt in attempts if attempt.output is not None]
        return self.window.build_row() | {
            "agreement": max(attempt.agreement for attempt in attempts),
            "logp": max(attempt.logp for attempt in generated or attempts),
            "min_k": max(attempt.min_k for attempt in attempts),
        }
