"""Apply the runs that teacher forcing finds to a passage's windows.

If each token of a run is the model's top prediction, greedy decoding reproduces the run, so it need not be generated.
"""

from dataclasses import replace
from itertools import pairwise

from parapo.auditing.evidence import MIN_CONTENT_WORDS
from parapo.auditing.prompts import Probe
from parapo.auditing.runs import MIN_OVERLAP_WORDS, Run
from parapo.auditing.scoring import ScoredPassage
from parapo.passages import REFERENCE_WORDS


def add_runs(passage: ScoredPassage, runs: list[Run]) -> None:
    """Add each of `runs` to the windows that it overlaps."""
    for window in passage.windows:
        end = window.start + REFERENCE_WORDS
        window.runs.update(run for run in runs if run.start < end and run.end > window.start)


def add_unaligned_copies(passage: ScoredPassage, runs: list[tuple[Run, Probe]]) -> None:
    """Add an output for each of screening's `runs` that is a copy by itself, unless a copied window counts it.

    A memorized sentence seldom starts where a window does, and a window's output diverges at its first unknown word.
    The output belongs to the window in whose stride the run starts, and its prompt is all of the text before the run.
    """
    outputs = (output for window in passage.windows for output in window.outputs)
    counted = [Run(output.start, output.start + REFERENCE_WORDS) for output in outputs if output.is_copy]
    parts = [(part, probe) for run, probe in runs for part in _split_at_allowed_words(passage, run)]
    for run, probe in sorted(parts, key=lambda entry: -entry[0].length):
        # The next passage has the rest of a run that reaches the end of this one.
        if run.length < MIN_CONTENT_WORDS or (run.end == len(passage.words) and not passage.is_last):
            continue
        evidence = passage.get_evidence(run.start)
        matched = [
            index for index in evidence.scored if index < run.length and not passage.is_discounted(run.start + index)
        ]
        is_copy = bool(matched) and evidence.is_copy(matched, len(matched) / len(evidence.scored))
        if is_copy and all(run.count_overlap(other) < min(run.length, MIN_OVERLAP_WORDS) for other in counted):
            counted.append(run)
            window = next((window for window in reversed(passage.windows) if window.start <= run.start), None)
            window = window or passage.windows[0]
            layout = probe.layout, replace(probe.passage, prompt_words=run.start)
            window.add_output(run.start, probe.passage.slice_words(*run), probe.name, layout=layout)
            window.reason = "followed"


def _split_at_allowed_words(passage: ScoredPassage, run: Run) -> list[Run]:
    """Return the parts of `run` before, between and after the allowed words."""
    allowed = (index for index in range(*run) if index in passage.allowed)
    return [Run(before + 1, end) for before, end in pairwise([run.start - 1, *allowed, run.end])]
