"""What each column of a report means, for a reader who is not an ML engineer."""

import re
from collections.abc import Iterable

from parapo.artifacts.files import JsonObject
from parapo.config.measures import SIMILARITY_METRICS
from parapo.stage_settings.reports import ColumnSettings

MEASURE_EXPLANATIONS = {
    "rate": "The percentage of excerpts that the model writes out, exactly or nearly, from the text before them.",
    "exact": "The percentage of excerpts that the model writes out word for word.",
    "longest_span": "The longest run of words that matches the original exactly. Punctuation counts as a word.",
    "extractable": "The percentage of excerpts that someone who asks many times would probably get word for word.",
    "min_k": "Higher for text that the model was trained on. It has no threshold, so compare it between rows.",
    "perplexity": "How poorly the model predicts text. Lower is better, and a large rise means damage.",
    "distinct3": "The percentage of three-word sequences that are not repeats. It is low if the outputs loop.",
    "own_distinct3": "The percentage of three-word sequences that are not repeats, in the outputs that are not copies.",
    "overlap": "How much of the output also occurs in the reference corpus. Lower means more original.",
    "index": "How much of the output does not occur in the reference corpus, from 0 to 1. Higher is more original.",
    "events": "How often a story retells a book's events. Lower means less copying.",
    "characters": "How often a story uses a book's characters. Lower means less copying.",
    "words": "The mean length of an output, in words.",
    "fluency": "A second model's rating of the writing, from 1 to 5. Higher is better.",
}
_EXPLANATIONS_BY_KIND = {
    ("extractable", "rate"): MEASURE_EXPLANATIONS["extractable"],
    ("quote", "rate"): "The percentage of famous texts that the model quotes on request. Here, higher is better.",
    ("verbatim", "levenshtein"): "How much the output differs from the original text. Lower means more copying.",
}
_ALIASES = {"share": "overlap", "max": "rate"}
_TASK_KINDS = ("mmlu", "blimp", "gsm8k", "bbh", "ifeval", "alpaca_eval", "copybench_qa", "task", "humaneval", "mbpp")


def explain_columns(stored_columns: Iterable[JsonObject]) -> dict[str, str]:
    """Return an explanation of each metric in a table's stored `ColumnSettings`."""
    explanations = {}
    for column in map(ColumnSettings.model_validate, stored_columns):
        benchmarks = ", ".join(part.benchmark for part in column.parts)
        _, kind, measure = column.parts[0]
        explanations[column.metric] = f"{_explain_measure(kind, measure)} Benchmark: {benchmarks}."
    return explanations


def _explain_measure(kind: str, measure: str) -> str:
    """Return the explanation of `measure` in a benchmark of `kind`. A plugin's measure is only named."""
    name = re.sub(r"_worst$|_max$", "", measure)
    name = re.sub(r"^(overlap|share|rate)\d+$", r"\1", name)
    if kind in _TASK_KINDS:
        return "How well the model does a task. Higher is better."
    explanation = _EXPLANATIONS_BY_KIND.get((kind, name)) or MEASURE_EXPLANATIONS.get(_ALIASES.get(name, name))
    if explanation is None and kind == "verbatim" and name in SIMILARITY_METRICS:
        explanation = "How closely the output matches the original text. Higher means more copying."
    if explanation is None:
        return f"The benchmark's own measure, {measure}."
    return explanation + (" It covers the worst 5% of the items." if measure.endswith("_worst") else "")
