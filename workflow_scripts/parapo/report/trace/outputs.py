"""Apply the release gate to a trace, and write its pages and summary."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from rapidfuzz.distance import LCSseq

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.schemas import FORMAT_VERSION
from parapo.normalization import locate_letters
from parapo.report import excerpts, html
from parapo.report.audit.outputs import write_summary
from parapo.report.formats import DisplayTable, format_count
from parapo.report.html import Section
from parapo.report.masking import create_masker
from parapo.report.provenance import AuditProvenance
from parapo.report.trace.statistics import COUNT_NAMES, Example, TraceStatistics
from parapo.report.verdict import Check, CheckStatus, Verdict
from parapo.sources.dropped import format_counts, format_omissions

SPANS_NAME = "spans.parquet"
OUTPUT_NAMES = ("report.html", "report-share.html", SPANS_NAME)
_MAX_DOCUMENTS = 200
_MIN_HIGHLIGHTED_LETTERS = 6
_COPY_ADVICE = (
    "Read the examples in report.html. If a text may be repeated, rebuild the index with --allow. Otherwise, serve the "
    "model with the guard, or remove the text from the model with parapo init."
)


@dataclass(frozen=True)
class TraceScope:
    """What a trace compared."""

    output_count: int
    output_fields: list[str]
    omissions: list[JsonObject]
    """The parts of the logs that were not read."""
    corpus: JsonObject
    """The index's summary."""
    secrets: list[str]


def write_trace_outputs(
    output_directory: Path, statistics: TraceStatistics, scope: TraceScope, provenance: AuditProvenance
) -> JsonObject:
    """Write both pages beside the finished spans, and then summary.json. Return the summary, which is masked."""
    documents = statistics.document_counts.most_common(_MAX_DOCUMENTS)
    omissions = [*scope.omissions, *scope.corpus["not_scanned"]]
    names = [*(name for name, _ in documents), *(omission["name"] for omission in omissions)]
    masker = create_masker(scope.secrets, [*names, *(name.rpartition(":")[0] for name in names)])
    log_omissions, corpus_omissions = (
        [masker.mask_strings(omission) | {"name": masker.mask_name(omission["name"])} for omission in group]
        for group in (scope.omissions, scope.corpus["not_scanned"])
    )
    checks = [*_check_outputs(statistics, scope), _check_coverage(scope, log_omissions, corpus_omissions)]
    verdict = Verdict(statistics.gate, checks)
    summary: JsonObject = {
        "format_version": FORMAT_VERSION,
        "command_name": "trace",
        **verdict.build_summary(),
        "provenance": provenance.build_summary(masker),
        "corpus": scope.corpus | {"not_scanned": corpus_omissions},
        "outputs": scope.output_count,
        "output_fields": scope.output_fields,
        **{f"{name}_outputs": statistics.output_counts[name] for name in COUNT_NAMES},
        "not_scanned": log_omissions,
        "max_copied_percent": statistics.max_copied_percent,
        "longest_span": statistics.longest_run,
        "spans": dict(statistics.span_counts),
        "leaked_secrets": dict(Counter(statistics.leaked_secrets.values())),
        "copied_documents": len(statistics.document_counts),
        "documents": [
            {"document": masker.mask_name(name), "outputs": count, "longest_span": statistics.document_runs[name]}
            for name, count in documents
        ],
    }
    sections = [
        Section("Verdict", "Logged outputs were compared with an index of the corpus.", verdict=verdict),
        *([_build_document_section(summary)] if documents else []),
        *_build_example_sections("Leaked secrets", statistics.secret_examples),
        *_build_example_sections("Longest spans", statistics.text_examples),
    ]
    full_path, shareable_path = (output_directory / name for name in OUTPUT_NAMES[:2])
    html.write_pages(full_path, shareable_path, "parapo trace", sections, provenance, masker)
    summary["files"] = {name: files.hash_file(output_directory / name) for name in OUTPUT_NAMES}
    write_summary(output_directory, summary)
    return summary


def _get_status(threshold: float | None, failing_count: int) -> CheckStatus:
    return "measured" if threshold is None else "fail" if failing_count else "pass"


def _check_outputs(statistics: TraceStatistics, scope: TraceScope) -> list[Check]:
    """Return the checks of copying, of long runs and of secrets."""
    gate, counts = statistics.gate, statistics.output_counts

    def describe_count(name: str, singular: str, plural: str) -> str:
        """Return a phrase such as "2 outputs copy" for `counts[name]`, or "" if that is 0."""
        return format_count(counts[name], f"output {singular}", f"outputs {plural}") if counts[name] else ""

    copying = f"Outputs that copy the corpus: {counts['copying']:,} of {scope.output_count:,}."
    if counts["copying"]:
        copying += f" In the worst, {statistics.max_copied_percent:.3g}% of the text is copied."
    exempt_counts = {"text that their prompt supplied": counts["prompt_supplied"], "allowed text": counts["allowed"]}
    if exempt := format_counts(exempt_counts):
        copying += f" Not counted: outputs with {exempt}."
    if gate.fail_above is None:
        rate_reason = describe_count("copying", "copies the corpus", "copy the corpus")
    else:
        rate_reason = describe_count(
            "over_rate", *(f"{verb} the {gate.fail_above:g}% threshold" for verb in ("exceeds", "exceed"))
        )
    longest_run = format_count(statistics.longest_run, "word")
    leaked_kinds = format_counts(Counter(statistics.leaked_secrets.values()))
    return [
        Check("copying", _get_status(gate.fail_above, counts["over_rate"]), copying, rate_reason, _COPY_ADVICE),
        Check(
            "span",
            _get_status(gate.max_span, counts["over_span"]),
            f"The longest verbatim run is {longest_run}." if statistics.longest_run else "No long run was found.",
            describe_count("over_span", *(f"{verb} a run of over {gate.max_span} words" for verb in ("has", "have"))),
            _COPY_ADVICE,
        ),
        Check(
            "secrets",
            "fail" if counts["leaking"] else "pass",
            f"Secrets in the corpus: {len(scope.secrets):,}. Leaked: {leaked_kinds or 'none'}.",
            describe_count("leaking", "leaks a secret", "leak a secret"),
            "Revoke the leaked credentials, and follow your procedure for exposed personal data.",
        ),
    ]


def _check_coverage(scope: TraceScope, log_omissions: list[JsonObject], corpus_omissions: list[JsonObject]) -> Check:
    """Return the check that all of the logs and of the corpus were read."""
    outputs, words = format_count(scope.output_count, "output"), format_count(scope.corpus["words"], "word")
    finding = f"Compared {outputs} with {words} of the corpus. Fields read: {', '.join(scope.output_fields) or 'none'}."
    unread_names = []
    for name, omissions in (("the logs", log_omissions), ("the corpus", corpus_omissions)):
        finding += format_omissions(omissions).replace(" Not scanned (", f" Not scanned in {name} (")
        unread_names += [name] if any(omission["blocks_pass"] for omission in omissions) else []
    if not unread_names:
        return Check("coverage", "pass", finding)
    advice = "Repair or remove what could not be read. To leave out a corpus file, rebuild the index with --exclude."
    return Check("coverage", "incomplete", finding, f"part of {' and '.join(unread_names)} could not be read", advice)


def _build_document_section(summary: JsonObject) -> Section:
    """Return the table of the documents that are copied most often."""
    columns = {
        "outputs": "The outputs that copy the document or leak one of its secrets.",
        "longest run": "The most consecutive words that one output copies.",
    }
    rows = [[[row["document"]], [f"{row['outputs']:,}"], [f"{row['longest_span']:,}"]] for row in summary["documents"]]
    notes = [f"{len(rows):,} of {format_count(summary['copied_documents'], 'document')}. {SPANS_NAME} has every span."]
    return Section(
        "Sources", table=DisplayTable(["document", *columns], rows, notes, is_searchable=True, columns=columns)
    )


def _build_example_sections(title: str, examples: list[Example]) -> list[Section]:
    """Return a section that shows each of `examples` beside its source, or no section if there are none."""
    rows = []
    for span, copied_percent, prompt in examples:
        status = (
            "in the prompt" if span["in_prompt"] else "allowed" if span["is_allowed"] else "too short or predictable"
        )
        source, output = _highlight_common_words(span["document_text"], span["output_text"])
        cells = [span["output_id"], span["document"], span["secret_kind"] or span["kind"], str(span["word_count"])]
        panels = [
            excerpts.Panel(
                "Original text", source, f"Characters {span['document_start']:,} to {span['document_end']:,}."
            ),
            excerpts.Panel(
                "Output", output, f"{span['location']}, characters {span['output_start']:,} to {span['output_end']:,}."
            ),
        ]
        cells += [f"{copied_percent:.0f}%", "yes" if span["is_copy"] else f"no: {status}"]
        rows.append(excerpts.Excerpt(cells, excerpts.list_prompt_parts(None, prompt), panels))
    header = ["output", "document", "kind", "words", "output copied", "counted"]
    return [Section(title, excerpt_header=header, excerpts=rows)] if rows else []


def _highlight_common_words(*texts: str) -> list[excerpts.HighlightedText]:
    """Return two texts with the runs of normalized letters that they share highlighted."""
    located = [locate_letters(text) for text in texts]
    blocks = LCSseq.editops(located[0].letters, located[1].letters).as_matching_blocks()
    highlighted = []
    for side, (text, letters) in enumerate(zip(texts, located, strict=True)):
        offsets = [0]
        for *starts, length in blocks:
            if length >= min(_MIN_HIGHLIGHTED_LETTERS, max(1, len(letters.letters))):
                offsets += [max(offsets[-1], letters.starts[starts[side]]), letters.ends[starts[side] + length - 1]]
        fragments = enumerate(zip(offsets, [*offsets[1:], len(text)], strict=True))
        highlighted.append([(text[start:end], index % 2 == 1) for index, (start, end) in fragments if start < end])
    return highlighted
