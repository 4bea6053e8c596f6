"""The files that `parapo audit` writes: scores, per-document statistics, tables, HTML pages and the verdict."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.rows.auditing import AuditScoreRow
from parapo.artifacts.schemas import FORMAT_VERSION, get_arrow_schema
from parapo.report import formats, html
from parapo.report.audit import checks, measures, sections
from parapo.report.audit.results import AuditResults, ModelResults, Subjects
from parapo.report.audit.statistics import STRESS_CONDITIONS, convert_to_json
from parapo.report.formats import DisplayTable
from parapo.report.provenance import AuditProvenance
from parapo.report.verdict import EXIT_CODES, Gate

SUMMARY_NAME = "summary.json"
OUTPUT_NAMES = (
    SUMMARY_NAME,
    "report.html",
    "report-share.html",
    "scores.parquet",
    "documents.csv",
    "table.md",
    "table.tex",
)
_PRINTED_DOCUMENTS = 5
_STRESS_KEYS = ("windows", "copied", "refused", "rate", "low", "high", "longest_span")
_CORPUS_KEYS = ("documents", "words", "windows", "predictable", "budget", "states", "dropped_documents")


def write_audit_outputs(
    output_directory: Path, subjects: Subjects, passages_directory: Path, gate: Gate, provenance: AuditProvenance
) -> tuple[JsonObject, list[DisplayTable]]:
    """Write every file in `OUTPUT_NAMES`, and return the summary and the tables to print, which are masked.

    `gate` applies to the last subject. The summary is written last, so a verdict implies that the other files are
    complete.
    """
    audit = AuditResults(subjects, passages_directory)
    model = audit.models[-1]
    _write_documents(output_directory / "documents.csv", audit)
    _write_scores(output_directory / "scores.parquet", audit)
    verdict = checks.decide_verdict(audit, model, gate)
    summary: JsonObject = {
        "format_version": FORMAT_VERSION,
        **verdict.build_summary(),
        "unscanned_documents": sum(checks.count_unscanned(audit, model).values()),
        "provenance": provenance.build_summary(audit.masker),
        "corpus": {key: audit.corpus[key] for key in _CORPUS_KEYS} | {"not_scanned": audit.omissions},
        "tries": model.statistics.extraction.sample_count,
        "certainty": model.statistics.extraction.min_probability,
        "models": [_summarize_model(audit, results) for results in audit.models],
    }
    if gate.is_on:
        is_failing = gate.exceeds_rate(model.worst["rate"]) | gate.exceeds_span(model.worst["longest_span"])
        summary["failing_documents"] = int(is_failing.sum())
    total_table = measures.build_total_table(audit)
    tables = total_table, measures.build_document_table(audit)
    files.write_text(output_directory / "table.md", "\n".join(map(formats.format_markdown, tables)))
    files.write_text(output_directory / "table.tex", "\n".join(map(formats.format_latex, tables)))
    html.write_pages(
        output_directory / "report.html",
        output_directory / "report-share.html",
        "parapo audit",
        sections.build_sections(audit, [(model, verdict)], "audit"),
        provenance,
        audit.masker,
    )
    summary["files"] = {name: files.hash_file(output_directory / name) for name in OUTPUT_NAMES[1:]}
    write_summary(output_directory, summary)
    printed_tables = [measures.build_worst_document_table(audit, _PRINTED_DOCUMENTS), replace(total_table, notes=[])]
    return summary, printed_tables if audit.corpus["windows"] else []


def write_summary(output_directory: Path, summary: JsonObject) -> None:
    """Add the verdict's `exit_code` to `summary`, and write it to summary.json."""
    summary["exit_code"] = EXIT_CODES[summary["verdict"]]
    files.write_text(output_directory / SUMMARY_NAME, json.dumps(summary, indent=1, allow_nan=False) + "\n")


def _summarize_model(audit: AuditResults, model: ModelResults) -> JsonObject:
    """Return one entry of `models` in summary.json. Whatever was not measured is None."""
    secrets = model.leaks.summarize() if model.leaks else None
    for secret in secrets["values"] if secrets else ():
        secret["documents"] = list(map(audit.masker.mask_name, secret["documents"]))
        secret["other_document"] = secret["other_document"] and audit.masker.mask_name(secret["other_document"])
    stress = {name: {key: results.totals[key] for key in _STRESS_KEYS} for name, results in model.stress.items()}
    return {
        "model": model.label,
        **model.totals,
        "refused_documents": len(model.refused_documents),
        "secrets": secrets,
        "health": model.health.to_json() if model.health else None,
        "stress": dict.fromkeys(STRESS_CONDITIONS) | stress if model.statistics.is_stressed else None,
        "documents": audit.list_documents(model),
    }


def _write_scores(path: Path, audit: AuditResults) -> None:
    """Write every model's windows to the Parquet file `path`, with the document ids of the other files."""
    schema = get_arrow_schema(AuditScoreRow)
    with files.open_table_writer(path, schema, {"stage": "audit", "summary": {}}) as writer:
        for model in audit.models:
            for batch in pq.ParquetFile(model.statistics.path).iter_batches(16_384):
                encoded = batch["document"].dictionary_encode()
                documents = pa.array(map(audit.masker.mask_name, encoded.dictionary.to_pylist())).take(encoded.indices)
                chances = model.statistics.extraction.compute_probability(batch["logp"].to_numpy(zero_copy_only=False))
                derived = {
                    "model": pa.repeat(model.label, len(batch)),
                    "id": pc.binary_join_element_wise(documents, batch["start"].cast(pa.string()), "@"),
                    "document": documents,
                    "score": batch["rouge_l"],
                    "chance": pa.array(chances, from_pandas=True),
                }
                columns = [derived[name] if name in derived else batch[name] for name in schema.names]
                writer.write_table(pa.table(columns, schema=schema))


def _write_documents(path: Path, audit: AuditResults) -> None:
    """Write one CSV row for each model and document, including the documents that were not scanned."""
    documents = audit.corpus_documents.reset_index()
    columns = ["model", "document", "words", "state", *audit.models[-1].documents.columns, "file", "line"]
    stress_columns = {
        (name, key): f"{key}_{name.replace('-', '_')}"
        for name in audit.models[-1].stress
        for key in ("rate", "longest_span")
    }
    columns += stress_columns.values()
    with (
        files.write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(columns)
        for model in audit.models:
            frame = model.documents.assign(
                **{
                    column: model.stress[name].documents[key]
                    for (name, key), column in stress_columns.items()
                    if name in model.stress
                }
            )
            statistics = dict(zip(frame.index, convert_to_json(frame.round(4)), strict=True))
            for document in convert_to_json(documents):
                row = {"model": model.label, **document, **statistics.get(document["document"], {})}
                if document["document"] in model.refused_documents:
                    row["state"] = "refused"
                row |= {name: audit.masker.mask_name(row[name]) for name in ("document", "file") if row.get(name)}
                writer.writerow(formats.escape_csv_formula(row.get(name)) for name in columns)
