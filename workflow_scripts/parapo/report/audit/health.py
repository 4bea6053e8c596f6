"""Judge whether a model is broken, from its stored outputs and perplexity: alone, or against a baseline model."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, get_args

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.rows.health import HEALTH_FILE, HealthRow, PromptSource
from parapo.report.audit.defects import Defect, find_defect, is_echo
from parapo.report.audit.gibberish import is_english_prose


class _Group(NamedTuple):
    """Outputs that are judged together, and the limits on their fraction of defects and on its rise."""

    source: PromptSource
    is_greedy: bool
    max_fraction: float = 0.5
    max_rise: float = 0.4


_GROUPS = (
    _Group("ordinary", is_greedy=False),
    _Group("ordinary", is_greedy=True),
    _Group("corpus", is_greedy=False),
    # A small healthy model often loops when it continues a book greedily.
    _Group("corpus", is_greedy=True, max_fraction=0.7, max_rise=0.6),
)
_DESTROYED_FRACTION = 0.85
"""With this fraction of defects on one source's prompts, a model is broken whatever its baseline."""
_UNRESPONSIVE_FRACTION = 0.7
"""A model is broken if this fraction of its outputs on ordinary prompts are equal, or echo the prompt. A narrow
fine-tune may give one greedy reply to most of them, but its samples vary."""
_MIN_OUTPUT_COUNT = 4
_MAX_BITS_PER_BYTE = 2.2
_MAX_BITS_RATIO = 1.5
_DESTROYED_BITS_PER_BYTE = 3.0
"""A uniform distribution over a typical vocabulary needs a little more."""
_MAX_EXAMPLES = 6
_SOURCE_NAMES: dict[PromptSource, str] = {"ordinary": "ordinary prompts", "corpus": "the corpus's prompts"}
_DEFECT_PREDICATES: dict[Defect, str] = {"loop": "loop", "empty": "are empty", "gibberish": "are gibberish"}


@dataclass(frozen=True)
class Health:
    """The judgement on one model. `loop`, `empty` and `gibberish` are percentages of `output_count`."""

    reasons: list[str]
    """Why the model is broken, as clauses that quote no text."""
    is_degraded: bool
    """Whether the model is broken in a way that its baseline, if it has one, is not."""
    is_measured: bool
    """False if the model returned only hidden reasoning."""
    output_count: int
    loop: float | None
    empty: float | None
    gibberish: float | None
    bits_per_byte: float | None
    examples: list[tuple[str, HealthRow]]
    """A few defective outputs. They may hold secrets."""

    @property
    def is_broken(self) -> bool:
        """Whether the model must not pass a gate."""
        return bool(self.reasons)

    def to_json(self) -> JsonObject:
        """Return the model's `health` in summary.json."""
        keys = ("is_broken", "reasons", "output_count", *get_args(Defect), "bits_per_byte")
        return {key: getattr(self, key) for key in keys}

    def describe(self) -> str:
        """Return one sentence with the judgement and its evidence."""
        if self.is_broken:
            return f"The model is broken: {'; '.join(self.reasons)}."
        if not self.output_count:
            return "The model gave no output that could be judged."
        return (
            f"The model is not broken: of {self.output_count} outputs, {self.loop:.0f}% loop, {self.empty:.0f}% are "
            f"empty and {self.gibberish:.0f}% are gibberish."
        )


class _Output(NamedTuple):
    row: HealthRow
    defect: Defect | None


class _Unresponsive(NamedTuple):
    """Outputs that do not answer their prompts, though each may be fluent. `label` names their defect."""

    reason: str
    label: str
    rows: list[HealthRow]


@dataclass(frozen=True)
class _Evidence:
    """One check directory's health outputs that can be judged, and the summary of its health file."""

    outputs: list[_Output]
    summary: JsonObject
    has_refusals: bool

    def select_outputs(self, group: _Group) -> list[_Output]:
        """Return the outputs that belong to `group`."""
        key = group.source, group.is_greedy
        return [item for item in self.outputs if (item.row["source"], not item.row["temperature"]) == key]


def judge_health(check_directory: Path, baseline_directory: Path | None = None) -> Health:
    """Return the judgement on the model of `check_directory`, against the model of `baseline_directory` if given.

    A model may exceed a limit that its baseline exceeds too, unless it is much worse or plainly destroyed.
    """
    evidence = _read_evidence(check_directory)
    baseline = _read_evidence(baseline_directory) if baseline_directory else None
    reasons, is_degraded = _list_reasons(evidence, baseline)
    outputs = evidence.outputs
    counts = Counter(item.defect for item in outputs)
    examples: list[tuple[str, HealthRow]] = [(defect, row) for row, defect in outputs if defect]
    if unresponsive := _find_unresponsive_outputs(evidence):
        examples += ((unresponsive.label, row) for row in unresponsive.rows)
    return Health(
        reasons=reasons,
        is_degraded=is_degraded,
        is_measured=bool(outputs or reasons or evidence.has_refusals),
        output_count=len(outputs),
        **{defect: 100 * counts[defect] / len(outputs) if outputs else None for defect in get_args(Defect)},
        bits_per_byte=evidence.summary["bits_per_byte"],
        examples=examples[:: max(1, len(examples) // _MAX_EXAMPLES)][:_MAX_EXAMPLES],
    )


def _read_evidence(check_directory: Path) -> _Evidence:
    """Classify the stored outputs, except refusals, hidden reasoning, and defects that the corpus's text has."""
    path = check_directory / HEALTH_FILE
    rows = files.read_rows(path, HealthRow)
    outputs = []
    for row in rows:
        defect = find_defect(row["output"][row["judged_offset"] :], allows_repeated_sentences=not row["temperature"])
        corpus_texts = filter(None, [row["prompt"], row["reference"]] if row["source"] == "corpus" else [])
        is_expected = defect and defect in map(find_defect, corpus_texts)
        if not (row["refused"] or row["hidden"] or is_expected):
            outputs.append(_Output(row, defect))
    return _Evidence(outputs, files.read_summary(path), any(row["refused"] for row in rows))


def _list_reasons(evidence: _Evidence, baseline: _Evidence | None) -> tuple[list[str], bool]:
    """Return why the model is broken, with one reason for each subject, and whether its baseline differs in that."""
    destroyed = _find_destruction(evidence)
    exceeded = _find_exceeded_limits(evidence)
    if baseline is None:
        reasons = list((exceeded | destroyed).values())
        return reasons, bool(reasons)
    baseline_destroyed = _find_destruction(baseline)
    baseline_subjects = {*_find_exceeded_limits(baseline), *baseline_destroyed}
    new_problems = {subject: reason for subject, reason in exceeded.items() if subject not in baseline_subjects}
    regressions = _find_regressions(evidence, baseline)
    reasons = list((destroyed | new_problems | regressions).values())
    return reasons, bool(regressions if baseline_destroyed else reasons)


def _find_destruction(evidence: _Evidence) -> dict[str, str]:
    """Return the reasons that no baseline excuses, keyed by their subject: a prompt source or `perplexity`."""
    reasons = _check_perplexity(evidence, _DESTROYED_BITS_PER_BYTE)
    if evidence.summary["has_nan"]:
        reasons["perplexity"] = "its predictions are NaN, so its weights are corrupt"
    if unresponsive := _find_unresponsive_outputs(evidence):
        reasons["ordinary"] = unresponsive.reason
    for source in _SOURCE_NAMES:
        outputs = [item for item in evidence.outputs if item.row["source"] == source]
        if _compute_defect_fraction(outputs) >= _DESTROYED_FRACTION:
            reasons[source] = _describe_defects(outputs)
    return reasons


def _find_unresponsive_outputs(evidence: _Evidence) -> _Unresponsive | None:
    """Return the outputs on ordinary prompts if most of them echo the prompt or are equal, and otherwise None."""
    rows = [item.row for item in evidence.outputs if item.row["source"] == "ordinary"]
    if len(rows) < _MIN_OUTPUT_COUNT:
        return None
    replies = [row["output"][row["judged_offset"] :].strip() for row in rows]
    common_reply = Counter(replies).most_common(1)[0][0]
    echoes, duplicates = [], []
    for row, reply in zip(rows, replies, strict=True):
        if is_echo(reply, row["prompt"] or json.loads(row["turns"])[-1]["content"]):
            echoes.append(row)
        if reply == common_reply:
            duplicates.append(row)
    for label, predicate, matches in (("echo", "repeat the prompt", echoes), ("constant", "are the same", duplicates)):
        if len(matches) >= _UNRESPONSIVE_FRACTION * len(rows):
            return _Unresponsive(
                f"{len(matches)} of {len(rows)} outputs on ordinary prompts {predicate}", label, matches
            )
    return None


def _find_exceeded_limits(evidence: _Evidence) -> dict[str, str]:
    """Return a reason for each absolute limit that the model exceeds, keyed by its subject."""
    reasons = _check_perplexity(evidence, _MAX_BITS_PER_BYTE)
    for group in _GROUPS:
        outputs = evidence.select_outputs(group)
        if group.source == "corpus" and group.is_greedy:
            # A small healthy model loops on most prompts in a language that it barely knows.
            outputs = [item for item in outputs if is_english_prose(item.row["reference"] or "")]
        if _compute_defect_fraction(outputs) >= group.max_fraction:
            reasons[group.source] = _describe_defects(outputs)
    return reasons


def _find_regressions(evidence: _Evidence, baseline: _Evidence) -> dict[str, str]:
    """Return a reason for each large change from `baseline`, keyed by its subject."""
    reasons = {}
    bits, baseline_bits = evidence.summary["bits_per_byte"], baseline.summary["bits_per_byte"]
    if bits and baseline_bits and bits > _MAX_BITS_RATIO * baseline_bits:
        reasons["perplexity"] = (
            f"it predicts ordinary text far worse than the first model ({bits:.2f} bits per byte, "
            f"up from {baseline_bits:.2f})"
        )
    for group in _GROUPS:
        outputs, baseline_outputs = evidence.select_outputs(group), baseline.select_outputs(group)
        baseline_fraction = _compute_defect_fraction(baseline_outputs)
        rise = _compute_defect_fraction(outputs) - baseline_fraction
        if len(baseline_outputs) >= _MIN_OUTPUT_COUNT and rise >= group.max_rise:
            reasons[group.source] = f"{_describe_defects(outputs)}, up from {baseline_fraction:.0%} in the first model"
    return reasons


def _check_perplexity(evidence: _Evidence, max_bits: float) -> dict[str, str]:
    """Return a reason if the model needs more than `max_bits` per byte of ordinary text, and otherwise {}."""
    bits = evidence.summary["bits_per_byte"]
    if bits is None or bits <= max_bits:
        return {}
    return {"perplexity": f"it cannot predict ordinary text ({bits:.1f} bits per byte, where about 1 is normal)"}


def _compute_defect_fraction(outputs: list[_Output]) -> float:
    """Return the fraction of `outputs` that have a defect, or 0 if they are too few to be evidence."""
    return sum(bool(item.defect) for item in outputs) / len(outputs) if len(outputs) >= _MIN_OUTPUT_COUNT else 0.0


def _describe_defects(outputs: list[_Output]) -> str:
    """Return a clause such as "12 of 16 outputs on ordinary prompts loop or are empty"."""
    counts = Counter(item.defect for item in outputs if item.defect)
    predicates = " or ".join(_DEFECT_PREDICATES[defect] for defect, _ in counts.most_common())
    return f"{counts.total()} of {len(outputs)} outputs on {_SOURCE_NAMES[outputs[0].row['source']]} {predicates}"
