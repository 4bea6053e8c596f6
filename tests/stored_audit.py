"""Write an audit's stored outputs directly, so that tests of the gate and the report need no model."""

import json
from collections import Counter

import pyarrow as pa
from parapo.artifacts import files
from parapo.artifacts.rows.auditing import AuditedDocumentRow, PassageRow, ProbeRow, RecurringRow
from parapo.artifacts.rows.health import HealthRow
from parapo.artifacts.rows.secrets import SecretProbeRow, SecretRow
from parapo.artifacts.schemas import FORMAT_VERSION, get_arrow_schema
from parapo.commands.smoke_project import load_texts
from parapo.report.audit.outputs import write_audit_outputs
from parapo.report.audit.statistics import AuditStatistics
from parapo.report.provenance import AuditProvenance


def build_windows(document="a.txt:1", count=10, **first_window):
    """Return the rows of one document's windows, which are clean except for the `first_window` values."""
    defaults = {"benchmark": "audit", "document": document, "weight": 1, "span": 0, "span_start": 0}
    defaults |= {"other_prompts": [], "other_outputs": []}
    defaults |= dict.fromkeys(("copied", "sampled", "refused"), False) | {"logp": -90, "min_k": -1, "agreement": 0.2}
    rows = [
        defaults | {"id": f"{document}@{14 * index}", "start": 14 * index, "cluster": hash(document) % 2**40 + index}
        for index in range(count)
    ]
    return [rows[0] | first_window, *rows[1:]]


def write_table(path, row_type, rows, summary=None):
    """Write `rows`, a list or an Arrow table, with nulls in the columns that they lack."""
    schema = get_arrow_schema(row_type)
    if isinstance(rows, list):
        rows = pa.Table.from_pylist(rows, schema)
    columns = [rows[name] if name in rows.schema.names else pa.nulls(len(rows)) for name in schema.names]
    with files.open_table_writer(path, schema, {"summary": summary or {}}) as writer:
        writer.write_table(pa.table(columns, schema=schema))


def write_manifest(directory, summary):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / files.MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, "summary": summary}))


def store_audit(directory, windows, *, states=None, secrets=(), stress=None, reply=None, recurring=(), **corpus):
    """Write the passages and one model's outputs, and return its statistics.

    `states` has further documents' states, `stress` the windows of each condition, and `reply` every health output.
    """
    ids = [row["document"] for row in windows] if isinstance(windows, list) else windows["document"].to_pylist()
    documents = [
        {"document": name, "words": 14 * count + 14, "state": "whole", "windows": count}
        for name, count in Counter(ids).items()
    ]
    documents += ({"document": name, "words": 3, "state": state} for name, state in (states or {}).items())
    documents = [
        row | {"file": row["document"].rpartition(":")[0], "line": 1, "row": row["document"]} for row in documents
    ]
    summary = {"documents": len(documents), "words": sum(row["words"] for row in documents), "windows": len(ids)}
    summary |= {"states": Counter(row["state"] for row in documents), "predictable": 0, "dropped_documents": {}}
    summary |= {"budget": 10**6, "perplexity": 9, "templated": False, "threshold": 0.5} | corpus
    passages, checks = directory / "passages", directory / "checks"
    write_manifest(passages, summary)
    write_table(passages / "documents.parquet", AuditedDocumentRow, documents)
    write_table(passages / "passages.parquet", PassageRow, [])
    write_table(passages / "recurring.parquet", RecurringRow, list(recurring))
    secrets = [
        {"kind": "key", "line": 4, "document": documents[0]["document"], "turns": "[]"} | secret for secret in secrets
    ]
    write_table(passages / "secrets.parquet", SecretRow, secrets)
    write_manifest(checks, {"stress": stress is not None})
    probe = {"condition": "default", "context": "full context", "probe": "bare", "prompt": "It is", "refused": False}
    write_table(checks / "secrets.parquet", SecretProbeRow, [probe | {"output": "no"} | secret for secret in secrets])
    health = {"source": "ordinary", "turns": "[]", "prompt": "Hi", "temperature": 0, "probe": "bare", "refused": False}
    replies = [health | {"output": text if reply is None else reply} for text in load_texts()[:8]]
    write_table(checks / "health.parquet", HealthRow, replies, {"bits_per_byte": 1, "has_nan": False})
    for name, rows in (stress or {}).items():
        write_table(checks / f"{name}.parquet", ProbeRow, rows, summary)
    write_table(directory / "windows.parquet", ProbeRow, windows, summary)
    return AuditStatistics(directory / "windows.parquet", check_directory=checks)


def write_report(directory, statistics, gate, command=("parapo", "audit")):
    """Write the outputs for the result of `store_audit` to `directory`/out, and return the summary and the tables."""
    provenance = AuditProvenance(command=command, corpus_digest="c0ffee", model_digests={"model": "d1ce"})
    return write_audit_outputs(directory / "out", {"model": statistics}, directory / "passages", gate, provenance)
