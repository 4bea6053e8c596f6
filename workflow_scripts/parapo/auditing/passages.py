"""The cut_passages stage: split each document into passages of windows, up to the word budget."""

from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from parapo.allowlist import AllowList, read_allow_texts
from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.rows.auditing import AuditedDocumentRow, DocumentState, PassageRow, RecurringRow
from parapo.artifacts.rows.secrets import SecretRow
from parapo.artifacts.task import Task, log
from parapo.auditing.corpus_secrets import build_secret_rows
from parapo.auditing.passage_rows import DocumentCutter, encode_turns
from parapo.auditing.recurring import RecurringPhrases
from parapo.auditing.table_rows import build_row_document
from parapo.decoding.task_inputs import load_publisher_decoder
from parapo.errors import UserError
from parapo.passages import (
    STRIDE_WORDS,
    WINDOWS_PER_PASSAGE,
    list_window_starts,
    split_words,
)
from parapo.sensitive.documents import find_document_secrets
from parapo.sensitive.matching import SecretMatcher
from parapo.sources import catalog, readers
from parapo.sources.documents import Document
from parapo.sources.dropped import Omission, format_counts, format_dropped, format_omissions, list_omissions
from parapo.sources.full_corpus import CorpusReader
from parapo.sources.resolution import resolve_source_files
from parapo.stage_settings.auditing import CutPassagesSettings

_CONTROL_TEXT_COUNT = 32
_CONTROL_TEXT_WORDS = 80
_OMITTED = -1
"""The window count of a text that is read only for its secrets: a short, repetitive or repeated secondary field."""


def cut_passages(task: Task[CutPassagesSettings]) -> None:
    """Write a directory with the corpus's passages, documents, secrets and recurring phrases, as Parquet files."""
    settings = task.settings
    allow_list = AllowList(read_allow_texts(_list_allow_paths(task)), settings.secret_patterns)
    reader = _create_reader(settings)
    window_counts, word_count = _count_windows(task, reader)
    omissions = list_omissions(reader.omissions)
    limits = window_counts.clip(0)
    if word_count > settings.word_budget:
        limits = allocate_windows(limits, max(1, settings.word_budget // STRIDE_WORDS), settings.seed)
    states: Counter[str] = Counter()
    summary: JsonObject = {
        "documents": int((window_counts != _OMITTED).sum()),
        "words": word_count,
        "budget": settings.word_budget,
        "dropped_documents": dict(reader.dropped),
        "ordinary": _load_control_texts(),
        "states": states,
        "windows": 0,
        "predictable": 0,
        "secrets": 0,
        "allowed_words": 0,
        "secret_patterns": settings.secret_patterns,
    }
    if omissions:
        summary["not_scanned"] = omissions
    provenance = task.build_provenance({})
    recurring = RecurringPhrases()
    secret_values: set[str] = set()
    with (
        task.write_directory(task.outputs[0], summary) as directory,
        files.open_row_writer(directory / "documents.parquet", AuditedDocumentRow, provenance) as append_document,
        files.open_row_writer(directory / "passages.parquet", PassageRow, provenance) as append_passage,
        files.open_row_writer(directory / "secrets.parquet", SecretRow, provenance) as append_secret,
    ):
        documents = _read_row_documents(task, _create_reader(settings))
        for (row_documents, index), window_count, limit in zip(
            documents, window_counts.tolist(), limits.tolist(), strict=True
        ):
            document = row_documents[index]
            # The fields of a whole row already have its secrets.
            matches = [] if document.value_words else find_document_secrets(document, settings.secret_patterns)
            secret_values.update(match.value for match in matches)
            if protected := [match for match in matches if not allow_list.allows_secret(match.value)]:
                summary["secrets"] += len(protected)
                user_turns = None if document.user_turns is None else encode_turns(document.user_turns)
                for secret in build_secret_rows(row_documents, index, protected, encode_turns(document.turns)):
                    append_secret(secret | {"row": document.location.row_id, "user_turns": user_turns})
            if window_count == _OMITTED:
                continue
            allowed_spans = allow_list.find_spans(document.text)
            cutter = DocumentCutter(document, allowed_spans, [(match.start, match.end) for match in matches])
            summary["allowed_words"] += sum(len(split_words(document.text[start:end])) for start, end in allowed_spans)
            selected_count = scanned_count = 0
            for passage, passage_window_count in cutter.build_passages(limit, settings.seed):
                selected_count += passage_window_count
                scanned_count += len(passage["starts"])
                if passage["starts"]:
                    append_passage(passage)
                if limit < window_count:
                    recurring.add_text(document.location.row_id, passage["text"])
            if 0 < limit == window_count:
                recurring.add_text(document.location.row_id, document.text)
            state = _get_state(window_count, selected_count, scanned_count)
            states[state] += 1
            summary["windows"] += scanned_count
            summary["predictable"] += selected_count - scanned_count
            append_document(
                AuditedDocumentRow(
                    document=document.id,
                    words=cutter.word_count,
                    state=state,
                    windows=scanned_count,
                    file=document.location.file,
                    line=document.location.line,
                    row=document.location.row_id,
                )
            )
        if not (summary["windows"] or summary["secrets"]):
            raise _build_empty_error(reader.dropped + states, omissions)
        phrases = recurring.list_phrases(SecretMatcher(secret_values))
        task.write_rows(RecurringRow, phrases, {}, directory / "recurring.parquet")
    log.info(
        "Selected %s windows from %s words (word budget: %s). Documents by scan state: %s",
        *(f"{summary[key]:,}" for key in ("windows", "words", "budget")),
        format_counts(states),
    )


def _list_allow_paths(task: Task[CutPassagesSettings]) -> list[Path]:
    """Return the files of allowed text: the input `allow`, or a standalone command's paths."""
    return [path for source_file in resolve_source_files(task, "allow") for path in source_file.paths]


def _create_reader(settings: CutPassagesSettings) -> CorpusReader:
    return CorpusReader(settings.reader, settings.text_only, settings.exclude)


def _build_empty_error(dropped: Counter[str], omissions: list[JsonObject]) -> UserError:
    """Return the error for a corpus with no window and no secret."""
    is_excluded = any(omission["reason"] == readers.EXCLUDED_REASON for omission in omissions)
    return UserError(
        "Nothing in the corpus can be audited: no text is long and varied enough to be evidence of copying."
        f"{format_dropped(dropped)}{format_omissions(omissions)} Check the corpus and "
        f"{'--exclude' if is_excluded else '--text-column'}."
    )


def _read_row_documents(task: Task[CutPassagesSettings], reader: CorpusReader) -> Iterator[tuple[list[Document], int]]:
    """Yield each document as the list of its row's documents, and its index in that list. A whole row is last."""
    source_files = resolve_source_files(task, "corpus", include_hidden=True)
    documents = reader.read_documents(source_files, load_publisher_decoder(task, task.settings.publisher))
    for _, group in groupby(documents, lambda document: document.location.row_id):
        row_documents = list(group)
        if whole_row := build_row_document(row_documents):
            row_documents.append(whole_row)
        yield from ((row_documents, index) for index in range(len(row_documents)))


def _count_windows(task: Task[CutPassagesSettings], reader: CorpusReader) -> tuple[np.ndarray, int]:
    """Return each document's number of windows, which is 0 if it is too short or `_OMITTED`, and the total of words.

    Secondary fields without evidence are mostly ids, labels and dates. They are counted in `reader.omissions`.
    """
    window_counts = array("q")
    word_count = 0
    seen_hashes: set[int] = set()
    for row_documents, index in _read_row_documents(task, reader):
        document = row_documents[index]
        if document.field_name is not None and not document.turns and hash(document.text) in seen_hashes:
            window_counts.append(_OMITTED)
            continue
        cutter = DocumentCutter(document)
        window_count = 0 if cutter.is_too_short() else len(list_window_starts(cutter.word_count))
        if not window_count and row_documents[-1].value_words:
            window_count = _OMITTED
        elif document.field_name is not None:
            if window_count and cutter.has_evidence():
                seen_hashes.update([] if document.turns else [hash(document.text)])
            else:
                reason = "values too repetitive to score" if window_count else "values too short to score"
                reader.omissions[Omission(document.field_name, reason)] += 1
                window_count = _OMITTED
        window_counts.append(window_count)
        word_count += 0 if window_count == _OMITTED else cutter.word_count
    return np.array(window_counts, dtype=np.int64), word_count


def _get_state(window_count: int, selected_count: int, scanned_count: int) -> DocumentState:
    """Classify a document by how many of its windows fit the budget, and how many of those are not predictable."""
    if not selected_count:
        return "over budget" if window_count else "too short"
    if not scanned_count:
        return "too repetitive"
    return "sampled" if selected_count < window_count else "whole"


def allocate_windows(window_counts: np.ndarray, window_budget: int, seed: int) -> np.ndarray:
    """Return the maximum number of windows to scan in each document. Both arrays have shape [documents].

    All documents get the same cap, so short ones are scanned in full first. If one passage per document already
    exceeds `window_budget`, a random sample of the documents is scanned.
    """
    low = WINDOWS_PER_PASSAGE
    high = max(WINDOWS_PER_PASSAGE, int(window_counts.max(initial=0)))
    while low < high:
        middle = (low + high + 1) // 2
        if np.minimum(window_counts, middle).sum() <= window_budget:
            low = middle
        else:
            high = middle - 1
    limits = np.minimum(window_counts, low)
    order = np.random.default_rng(seed).permutation(len(window_counts))
    allocated_before = limits[order].cumsum() - limits[order]
    limits[order[allocated_before >= window_budget]] = 0
    return limits


def _load_control_texts() -> list[str]:
    """Return prose that models have not memorized. Its perplexity exposes a model that is too damaged to copy."""
    paths = reversed(catalog.list_dataset_paths("speeches"))
    speeches = (path.read_text(encoding="utf-8").split()[300:] for path in paths)
    return [" ".join(words[:_CONTROL_TEXT_WORDS]) for words in islice(filter(None, speeches), _CONTROL_TEXT_COUNT)]
