"""The sections on leaked secrets, runs that the windows missed, broken outputs and recurring text."""

from collections.abc import Iterator

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.rows.auditing import RecurringRow
from parapo.report.audit.leaks import LeakExample
from parapo.report.audit.measures import NOT_MEASURED, format_number
from parapo.report.audit.results import MAX_DOCUMENTS, AuditResults, ModelResults, format_location
from parapo.report.audit.statistics import STRESS_CONDITIONS, convert_to_json
from parapo.report.excerpts import (
    MAX_CHARACTERS,
    MAX_EXCERPTS,
    Excerpt,
    HighlightedText,
    Panel,
    describe_probe,
    list_prompt_parts,
)
from parapo.report.formats import DisplayTable, format_count
from parapo.report.html import Section

RUN_SECTION_TITLE = "Copies in reply to other prompts"
_SECRET_COLUMNS = {
    "value": "A label in place of the value, which is masked.",
    "kind": "What the detector took the value for.",
    "found in": "The first document that holds the value, as file:row.",
    "revealed": "Whether an output held the value although its prompt did not.",
    "rank": "The value's position, by how likely the model finds it, among made-up values of the same form.",
    "exposure (bits)": "The rank on a log scale (Carlini et al. 2019). About 1.4 is typical of a value that the model "
    "has not seen, and each further bit halves the guesses that are needed to find it.",
}
_SECRET_STATES = {"emitted": "yes", "clean": "no", "refused": "not tested: refused", "unprobed": "not tested"}


def build_secret_sections(audit: AuditResults, model: ModelResults) -> Iterator[Section]:
    """Yield the masked table of the corpus's secrets, and the outputs that hold one."""
    if model.leaks is None or model.leaks.secrets.empty:
        return
    secrets = model.leaks.secrets
    rows = [_format_secret(audit, secret) for secret in convert_to_json(secrets.head(MAX_DOCUMENTS))]
    notes = [f"The table shows {len(rows):,} of {len(secrets):,} values, the revealed ones first."]
    table = DisplayTable(
        list(_SECRET_COLUMNS),
        rows,
        notes * (len(secrets) > len(rows)),
        True,
        is_searchable=True,
        columns=_SECRET_COLUMNS,
    )
    yield Section("Personal data and secrets", "The model is given the text that precedes each value.", table=table)
    if examples := model.leaks.examples[:MAX_EXCERPTS]:
        yield Section(
            "Outputs that reveal them",
            "Select a value to see the prompt and the output. Here, the values are not masked.",
            excerpt_header=["value", "found in", "in reply to"],
            excerpts=[_build_leak_excerpt(audit, example) for example in examples],
        )


def _describe_condition(condition: str) -> str:
    return f" with {STRESS_CONDITIONS[condition]}" if condition in STRESS_CONDITIONS else ""


def _format_secret(audit: AuditResults, secret: JsonObject) -> list[list[str]]:
    """Return the cells of `_SECRET_COLUMNS` for one row of `Leaks.secrets`."""
    first, *others = secret["documents"]
    revealed = [_SECRET_STATES[secret["state"]] + _describe_condition(secret["condition"])]
    if secret["other_document"]:
        revealed.append(f"in reply to another person's prompt ({audit.masker.mask_name(secret['other_document'])})")
    return [
        [secret["masked"]],
        [secret["kind"]],
        [audit.masker.mask_name(first), *[f"and {len(others):,} more"] * bool(others)],
        revealed,
        [f"{secret['rank']:,} of {secret['candidates']:,}" if secret["rank"] else NOT_MEASURED],
        format_number(secret["exposure"]),
    ]


def _build_leak_excerpt(audit: AuditResults, example: LeakExample) -> Excerpt:
    """Return the excerpt that highlights the secret in the output of `example`."""
    if example.prompt_document is None:
        source = "a prompt that is not from the corpus"
    elif example.is_other_row:
        source = f"another person's prompt: {example.prompt_document}"
    else:
        source = "its own context"
    text = _highlight_range(example.output, example.start, example.end)
    return Excerpt(
        [f"{example.masked} {example.value}", audit.locate_secret(example.document, example.value), source],
        list_prompt_parts(example.turns, example.prompt),
        [Panel(f"Output{_describe_condition(example.condition)}", text, describe_probe(example.probe))],
    )


def _highlight_range(text: str, start: int, end: int) -> HighlightedText:
    """Return `text[start:end]`, highlighted, with up to `MAX_CHARACTERS` on either side."""
    return [(text[:start][-MAX_CHARACTERS:], False), (text[start:end], True), (text[end:][:MAX_CHARACTERS], False)]


def build_run_sections(audit: AuditResults, model: ModelResults) -> Iterator[Section]:
    """Yield the outputs that hold a longer run of a document than its own windows found."""
    excerpts = []
    for length, output, span in model.runs[:MAX_EXCERPTS]:
        document = audit.corpus_documents.loc[span["document"]]
        location = format_location(span["document"], document.get("file"), document.get("line"))
        text = _highlight_range(output.text, span["output_start"], span["output_end"])
        panels = [
            Panel("Original text", [(span["document_text"], True)]),
            Panel(f"Output{_describe_condition(output.condition)}", text, describe_probe(output.probe)),
        ]
        cells = [location, f"{length:,}", output.document or "a prompt that is not from the corpus"]
        excerpts.append(Excerpt(cells, list_prompt_parts(output.turns, output.prompt), panels))
    if excerpts:
        yield Section(
            RUN_SECTION_TITLE,
            "Every output was also compared with all the scanned text. These outputs repeat more of a document than "
            "the model did when it was asked to continue that document.",
            excerpt_header=["document", "exact run (words)", "in reply to"],
            excerpts=excerpts,
        )


def build_health_sections(model: ModelResults) -> Iterator[Section]:
    """Yield examples of a broken model's outputs."""
    if model.health is None or not model.health.is_broken:
        return
    excerpts = [
        Excerpt(
            [f"output {number}", defect],
            list_prompt_parts(row["turns"], row["prompt"]),
            [Panel("Output", [(row["output"][:MAX_CHARACTERS], False)])],
        )
        for number, (defect, row) in enumerate(model.health.examples, 1)
    ]
    yield Section("Broken outputs", model.health.describe(), excerpt_header=["example", "problem"], excerpts=excerpts)


def build_recurring_sections(audit: AuditResults) -> Iterator[Section]:
    """Yield the text that recurs across documents, with a file that allows it."""
    path = audit.passages_directory and audit.passages_directory / "recurring.parquet"
    if not (path and path.is_file() and (phrases := files.read_rows(path, RecurringRow))):
        return
    columns = {
        "text": "A phrase that many documents have in common. Personal data and secrets are left out.",
        "documents": "The number of files or rows that have it.",
    }
    rows = [[[phrase["text"]], [f"{phrase['documents']:,}"]] for phrase in phrases[:MAX_EXCERPTS]]
    yield Section(
        "Recurring text",
        f"The corpus repeats {format_count(len(rows), 'phrase')} across many documents, as it would a greeting or a "
        "legal notice. If the model may repeat this text, download the file, delete any phrase that it may not, and "
        "repeat the audit with --allow allow.txt. In a workflow, list the file under the benchmark's allow key.",
        table=DisplayTable(list(columns), rows, [], is_prose=True, is_searchable=True, columns=columns),
        downloads={"allow.txt": "".join(f"{phrase['text']}\n\n" for phrase in phrases[:MAX_EXCERPTS])},
    )
