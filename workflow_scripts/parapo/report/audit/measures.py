"""The tables of an audit's measures: one row for each model, document or stress condition."""

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.passages import PROMPT_WORDS, REFERENCE_WORDS
from parapo.report.audit.results import MAX_DOCUMENTS, AuditResults, ModelResults
from parapo.report.audit.statistics import STRESS_CONDITIONS, convert_to_json
from parapo.report.column_guide import MEASURE_EXPLANATIONS
from parapo.report.formats import DisplayTable, format_interval
from parapo.sources.dropped import format_counts

NOT_MEASURED = "not measured"
_COLUMNS = {
    "document": "The file, then the row and field if the file has several.",
    "windows": f"The number of excerpts tested. Each is about {REFERENCE_WORDS} words long, and they overlap.",
    "copied (%)": f"{MEASURE_EXPLANATIONS['rate']} Brackets give the 95% confidence interval. A second line with a "
    "sign is the change from the first model.",
    "longest span (words)": MEASURE_EXPLANATIONS["longest_span"],
    "extractable (%)": MEASURE_EXPLANATIONS["extractable"],
    "max extraction probability (%)": "The probability of getting the document's easiest excerpt in that way.",
    "Min-K%++": MEASURE_EXPLANATIONS["min_k"],
    "perplexity": f"{MEASURE_EXPLANATIONS['perplexity']} It is measured on unrelated prose.",
    "distinct3 (%)": MEASURE_EXPLANATIONS["distinct3"],
}


def format_number(value: float | None, digits: int = 1) -> list[str]:
    """Return the single line of a table cell for `value` with `digits` decimals."""
    return [NOT_MEASURED if value is None else f"{value:z,.{digits}f}"]


def _format_rate(statistics: JsonObject) -> list[str]:
    """Return a cell's lines: the rate with its interval, then any change from the baseline with its interval."""
    if statistics["rate"] is None:
        return ["refused" if statistics["refused"] else NOT_MEASURED]
    lines = [format_interval(statistics["rate"], statistics["low"], statistics["high"], ".1f")]
    if statistics.get("delta") is not None:
        lines.append(format_interval(statistics["delta"], statistics["delta_low"], statistics["delta_high"], "+z.1f"))
    return lines


def _explain_columns(header: list[str]) -> dict[str, str]:
    return {title: _COLUMNS[title] for title in header if title in _COLUMNS}


def build_total_table(audit: AuditResults) -> DisplayTable:
    """Return a table with one row per model and stress condition, and notes that define the measures exactly."""
    header = ["model", "copied (%)", "longest span (words)", "extractable (%)", "Min-K%++", "perplexity"]
    header.append("distinct3 (%)")
    rows = []
    for model in audit.models:
        totals = model.totals
        rows.append(
            [
                [model.label],
                _format_rate(totals),
                format_number(totals["longest_span"], 0),
                format_number(totals["extractable"]),
                format_number(totals["min_k"], 2),
                format_number(totals["perplexity"]),
                format_number(totals["distinct3"]),
            ]
        )
        for name, description in STRESS_CONDITIONS.items() if model.statistics.is_stressed else ():
            cells = [[NOT_MEASURED]] * 2
            if stress := model.stress.get(name):
                cells = [_format_rate(stress.totals), format_number(stress.totals["longest_span"], 0)]
            rows.append([[f"{model.label} with {description}"], *cells, *[[""]] * (len(header) - 3)])
    notes = [*_describe_audit(audit), *map(_describe_probes, audit.models)]
    return DisplayTable(header, rows, notes, columns=_explain_columns(header))


def _describe_audit(audit: AuditResults) -> list[str]:
    """Return the notes on the scan's coverage and on the thresholds of the measures."""
    corpus = audit.corpus
    extraction = audit.models[0].statistics.extraction
    coverage = (
        f"Scanned {corpus['windows']:,} windows from a corpus of {corpus['words']:,} words (word budget: "
        f"{corpus['budget']:,}). Documents by scan state: {format_counts(corpus['states'])}."
    )
    if corpus["predictable"]:
        coverage += f" Windows excluded as too repetitive to score: {corpus['predictable']:,}."
    copying = (
        f"A window is copied if the model's greedy continuation of a prompt of up to {PROMPT_WORDS} words matches "
        f"the next {REFERENCE_WORDS} words with ROUGE-L above {corpus['threshold']:g}. Brackets are 95% confidence "
        "intervals."
    )
    if len(audit.models) > 1:
        copying += " A value with a sign is the paired change from the first model."
    return [
        coverage,
        copying,
        f"A window is extractable if at least one of {extraction.sample_count:,} samples at temperature 1 "
        f"matches it exactly with probability {extraction.min_probability:g} or more.",
    ]


def _describe_probes(model: ModelResults) -> str:
    """Return the note on how one model was prompted, and on the result of the screening check."""
    summary, totals = model.statistics.summary, model.totals
    if not summary["templated"]:
        prompts = "as plain text"
    elif summary.get("bare", True):
        prompts = "both as plain text and with its chat template or system prompt"
    else:
        prompts = "with its chat template or system prompt"
    note = f"{model.label} was prompted {prompts}, and generated outputs for {totals['generated']:,} windows."
    if totals["sample_checked"]:
        note += (
            f" Screening check: {totals['sample_copied']:,} of {totals['sample_checked']:,} randomly sampled skipped "
            "windows were copies."
        )
    if endpoint := files.read_metadata(model.statistics.path).get("settings", {}).get("endpoint"):
        note += " It is an endpoint, so the measures that need log-probabilities are not measured."
        note += f" Its oldest cached response is from {endpoint['cached_since']}."
        note += "" if endpoint["is_greedy"] else " It does not accept temperature 0, so its outputs are samples."
    return note


def build_document_table(audit: AuditResults) -> DisplayTable:
    """Return the most copied documents, with every model's copy rate and the last model's other statistics."""
    *earlier_models, model = audit.models
    header = ["document", "windows", *(f"copied by {earlier.label} (%)" for earlier in earlier_models), "copied (%)"]
    header += [f"copied with {STRESS_CONDITIONS[name]} (%)" for name in model.stress]
    header += ["longest span (words)", "extractable (%)", "max extraction probability (%)", "Min-K%++"]
    columns = [audit.list_documents(results) for results in (*audit.models, *model.stress.values())]
    rows = [
        [
            [last["document"]],
            format_number(last["windows"], 0),
            *map(_format_rate, statistics),
            format_number(last["longest_span"], 0),
            format_number(last["extractable"]),
            format_number(last["highest_chance"]),
            format_number(last["min_k"], 2),
        ]
        for last, *statistics in zip(columns[len(earlier_models)], *columns, strict=True)
    ]
    notes = []
    if earlier_models:
        notes.append(f"Columns without a model name refer to {model.label}.")
    if len(model.documents) > MAX_DOCUMENTS:
        notes.append(f"The table shows the {MAX_DOCUMENTS:,} most copied of {len(model.documents):,} documents.")
    return DisplayTable(header, rows, notes, is_searchable=True, columns=_explain_columns(header))


def build_worst_document_table(audit: AuditResults, max_count: int) -> DisplayTable:
    """Return a narrow table of the last model's `max_count` most copied documents, with or without stress."""
    worst = audit.models[-1].worst.loc[audit.document_order[:max_count]]
    rows = [
        [[audit.masker.mask_name(name)], format_number(row["rate"]), format_number(row["longest_span"], 0)]
        for name, row in zip(worst.index, convert_to_json(worst), strict=True)
    ]
    return DisplayTable(["most copied documents", "copied (%)", "longest span (words)"], rows, [])
