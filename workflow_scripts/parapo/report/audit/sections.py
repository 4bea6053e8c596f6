"""The sections of an audit's page, from the verdict and the evidence down to the technical measures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pyarrow.dataset as ds

from parapo import metrics
from parapo.passages import REFERENCE_WORDS
from parapo.report import charts
from parapo.report.audit import checks, evidence, measures
from parapo.report.audit.results import MAX_DOCUMENTS, AuditResults, ModelResults, format_location
from parapo.report.audit.statistics import STRESS_CONDITIONS
from parapo.report.copy_map import MapRow, draw_strip
from parapo.report.excerpts import MAX_EXCERPTS, Excerpt, select_excerpts
from parapo.report.formats import DisplayTable, format_count
from parapo.report.html import Section
from parapo.report.verdict import Verdict

_MAX_MAP_DOCUMENTS = 50
_MAX_STRESS_EXCERPTS = 30
_HISTOGRAMS = {
    "agreement": ("Next-token accuracy in all windows", "fraction of tokens predicted"),
    "rouge_l": ("ROUGE-L in the windows with a generated output", "ROUGE-L"),
}


def build_sections(
    audit: AuditResults, verdicts: Sequence[tuple[ModelResults, Verdict]], benchmark: str
) -> list[Section]:
    """Return the sections for one audit, with the verdict and the evidence for each model of `verdicts`."""
    sections = [_build_map_section(audit)] if audit.corpus["windows"] else []
    for model, verdict in verdicts:
        own_sections = [
            Section("Verdict", checks.describe_scope(audit, model), verdict),
            *evidence.build_secret_sections(audit, model),
            *evidence.build_run_sections(audit, model),
            *evidence.build_health_sections(model),
        ]
        suffix = f" ({model.label})" if len(verdicts) > 1 else ""
        sections += (replace(section, title=section.title + suffix) for section in own_sections)
    if audit.corpus["windows"]:
        sections += _build_copy_sections(audit, benchmark)
    sections += evidence.build_recurring_sections(audit)
    if audit.omissions:
        sections.append(_build_omission_section(audit))
    if audit.corpus["windows"]:
        sections.append(Section("Documents", table=measures.build_document_table(audit)))
    return [
        *sections,
        Section("Technical measures", table=measures.build_total_table(audit), charts=_draw_histograms(audit)),
    ]


def _build_map_section(audit: AuditResults) -> Section:
    """Return the map of the whole corpus and of its most copied documents."""
    last = audit.models[-1]
    strips = {model.label: model for model in audit.models}
    strips |= {f"with {STRESS_CONDITIONS[name]}": results for name, results in last.stress.items()}
    word_counts = audit.corpus_documents["words"]
    offsets = word_counts.cumsum() - word_counts
    documents = audit.document_order[:_MAX_MAP_DOCUMENTS]
    rows = {name: MapRow(audit.masker.mask_name(name), int(word_counts[name]), []) for name in documents}
    corpus_row = MapRow("All documents, end to end", int(word_counts.sum()), [])
    for label, results in strips.items():
        windows = results.statistics.windows.query("not refused")
        prefix = f"{label}: " if len(strips) > 1 else ""
        indices = word_counts.index.get_indexer(windows["document"].cat.categories)[windows["document"].cat.codes]
        windows = windows.assign(end=np.minimum(windows["start"] + REFERENCE_WORDS, word_counts.to_numpy()[indices]))
        strip = _draw_windows(corpus_row.word_count, windows, offsets.to_numpy()[indices])
        corpus_row.strips.append((prefix + _describe_rate(results.totals["rate"]), strip))
        for name, group in windows[windows["document"].isin(documents)].groupby("document", observed=True):
            caption = prefix + _describe_rate(results.documents.loc[name, "rate"])
            rows[name].strips.append((caption, _draw_windows(rows[name].word_count, group, 0)))
    introduction = "Each bar is a document, from its first word on the left to its last on the right."
    if len(audit.document_order) > len(documents):
        introduction += f" These are the {len(documents)} most copied of {len(audit.document_order):,} documents."
    copy_map = [corpus_row] * (len(word_counts) > 1) + [row for row in rows.values() if row.strips]
    return Section("Where the text is copied", introduction, copy_map=copy_map)


def _draw_windows(word_count: int, windows: pd.DataFrame, offsets: np.ndarray | int) -> dict[str, str]:
    starts, ends = (windows[column].to_numpy() + offsets for column in ("start", "end"))
    return draw_strip(word_count, starts, ends, windows["copied"].to_numpy())


def _describe_rate(rate: float | None) -> str:
    return "refused" if rate is None else f"{rate:.3g}% copied"


def _build_copy_sections(audit: AuditResults, benchmark: str) -> Iterator[Section]:
    """Yield the outputs that are closest to the corpus: every model's, then the last model's under stress."""
    yield from _build_copy_section(
        "Closest copies", {model.label: model for model in audit.models}, benchmark, MAX_EXCERPTS
    )
    for name, results in audit.models[-1].stress.items():
        if results.totals["copied"]:
            title = f"Closest copies with {STRESS_CONDITIONS[name]}"
            yield from _build_copy_section(title, {results.label: results}, benchmark, _MAX_STRESS_EXCERPTS)


def _build_copy_section(
    title: str, models: Mapping[str, ModelResults], benchmark: str, max_count: int
) -> Iterator[Section]:
    """Yield a section of excerpts that are labelled by file and line, unless nothing was generated."""
    paths = {label: model.statistics.path for label, model in models.items()}
    if not (excerpts := select_excerpts(paths, benchmark, max_count)):
        return
    dataset = ds.dataset(list(paths.values())[-1])
    columns = [
        name for name in ("id", "document", "start", "span", "copied", "file", "line") if name in dataset.schema.names
    ]
    for row in dataset.to_table(columns, pc.field("id").isin(list(excerpts))).to_pylist():
        location = format_location(row["document"], row.get("file"), row.get("line"))
        result = f"yes, exact run: {format_count(row['span'], 'word')}" if row["copied"] else "no"
        cells = excerpts[row["id"]].cells
        cells[:] = [location, f"{row['start'] + 1:,}", *cells[1:], result]
    section = build_excerpt_section(title, list(paths), list(excerpts.values()))
    location_title, *similarity_titles = section.excerpt_header
    section.excerpt_header = [location_title, "from word", *similarity_titles, f"copied by {list(paths)[-1]}"]
    yield section


def build_excerpt_section(title: str, labels: Sequence[str], excerpts: list[Excerpt]) -> Section:
    """Return the section for `excerpts` from `select_excerpts`, whose subjects have the `labels`."""
    introduction = (
        "Select an example to see the prompt, the original text and the model's output, with the words that they "
        "share highlighted. Similarity (ROUGE-L) is 100% for an exact copy."
    )
    header = ["example", *(f"similarity: {label}" for label in labels)]
    return Section(title, introduction, excerpt_header=header, excerpts=excerpts)


def _build_omission_section(audit: AuditResults) -> Section:
    """Return the table of unread files and fields, with each one's reason, count and effect on a pass."""
    rows = [
        [[entry["name"]], [entry["reason"]], [f"{entry['count']:,}"], ["yes" if entry["blocks_pass"] else "no"]]
        for entry in audit.omissions[:MAX_DOCUMENTS]
    ]
    notes = [f"summary.json lists all {len(audit.omissions):,}."] if len(audit.omissions) > len(rows) else []
    columns = {
        "count": "The number of files or values that were left out for this reason.",
        "prevents a pass": "Whether it may hold text that the model could have copied, and that you did not exclude.",
    }
    header = ["file or field", "reason", *columns]
    return Section("Not scanned", table=DisplayTable(header, rows, notes, True, is_searchable=True, columns=columns))


def _draw_histograms(audit: AuditResults) -> dict[str, bytes]:
    """Return an SVG by caption for each of `_HISTOGRAMS` that was measured, with one histogram for each model."""
    images = {}
    for column, (caption, x_label) in _HISTOGRAMS.items():
        values = {model.label: model.statistics.windows[column].dropna() for model in audit.models}
        if counts := {label: metrics.compute_histogram(scores) for label, scores in values.items() if len(scores)}:
            images[caption] = charts.render_histograms(counts, x_label, "windows")
    return images
