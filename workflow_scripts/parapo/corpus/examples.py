"""Read a split's candidate examples, from rows with a prompt and a response or from a corpus's segments."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

from parapo.artifacts import files
from parapo.artifacts.rows.corpus import SegmentRow
from parapo.artifacts.task import Task
from parapo.config.fusion import SplitSettings
from parapo.decoding.task_inputs import load_prompt_encoder
from parapo.errors import UserError
from parapo.sources import readers
from parapo.sources.documents import CONVERSATION_COLUMNS, Record, Turn, extract_replies, read_records
from parapo.sources.resolution import resolve_source_files
from parapo.stage_settings.corpus import CorpusSplitSettings, SplitDataSettings

_DOCSTRING = re.compile(r"\"\"\".*?\"\"\"|'''.*?'''", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Example:
    """A prompt and its response, which is `reference`."""

    id: str
    prompt: str
    reference: str
    text: str
    """The protected text: the response, or all of a segment."""
    work: str
    """Identifies the book, repository or other work. All examples of one work go to the same part."""
    token_ids: list[int] | None = None
    turns: list[Turn] | None = None


def read_examples(task: Task[SplitDataSettings], dropped: Counter[str]) -> Iterator[Example]:
    """Yield the examples that pass the split's filters, and count the others in `dropped` by reason."""
    splitting = task.settings.splitting
    if task.settings.mode == "corpus":
        examples = _read_segment_examples(cast("Task[CorpusSplitSettings]", task))
    else:
        examples = _read_row_examples(task)
    for example in examples:
        response = example.reference
        if not response.strip():
            dropped["empty"] += 1
        elif not response.startswith(splitting.starts_with):
            dropped["another start"] += 1
        elif len(response) < splitting.min_characters or len(example.prompt) < splitting.min_prompt_characters:
            dropped["too short"] += 1
        elif splitting.max_characters and len(response) > splitting.max_characters:
            dropped["too long"] += 1
        else:
            yield example


def _convert_to_text(value: object) -> str:
    """Return a cell as text. Null becomes "", and so does NaN, which is how empty cells are often saved."""
    return "" if value is None or value != value else readers.replace_surrogates(str(value))


def _assign_works(records: Iterable[Record], work_column: str | None) -> Iterator[tuple[Record, str]]:
    """Yield each record with its work's identifier. A record with no value in `work_column` is a separate work."""
    has_named_work = False
    for record in records:
        value = record.get_field(work_column, object) if work_column and record.has_field(work_column) else None
        if isinstance(value, list | dict):
            raise record.build_error(
                f"`work_column` {work_column!r} holds a {type(value).__name__}. It must hold one name or number"
            )
        # An integer column with a missing value is often saved as 1.0, 2.0 and so on.
        name = re.sub(r"^(\d+)\.0$", r"\1", " ".join(_convert_to_text(value).casefold().split()))
        has_named_work = has_named_work or bool(name)
        yield record, f"work {name}" if name else record.id
    if work_column and not has_named_work:
        raise UserError(f"`work_column` is {work_column!r}, but no row has a value in it. Correct or remove the key.")


def _read_row_examples(task: Task[SplitDataSettings]) -> Iterator[Example]:
    """Yield an example for each prompt and response row of the `data` input, and for each conversation reply.

    Raises `UserError` if the two columns are the same, or if a row has only a text.
    """
    splitting = task.settings.splitting
    if splitting.prompt_column.casefold() == splitting.response_column.casefold():
        raise UserError(
            f"`prompt_column` and `response_column` are both {splitting.prompt_column!r}. "
            "For plain text, split a corpus."
        )
    columns = splitting.prompt_column, splitting.response_column
    has_default_columns = columns == (SplitSettings().prompt_column, SplitSettings().response_column)
    conversation_columns = CONVERSATION_COLUMNS if has_default_columns else ()
    records = read_records(resolve_source_files(task, "data"), splitting.response_column, *conversation_columns)
    for record, work in _assign_works(records, splitting.work_column):
        is_conversation = not all(map(record.has_field, columns)) and any(map(record.has_field, conversation_columns))
        if is_conversation and (replies := [reply for reply in extract_replies(record) if reply.turns]):
            for reply in replies:
                prompt = "\n".join(turn["content"] for turn in reply.turns)
                yield Example(
                    id=reply.id, prompt=prompt, reference=reply.text, text=reply.text, work=work, turns=reply.turns
                )
            continue
        if len(record.row) == 1:
            raise UserError(f"{record.path} has texts and no prompts. Declare it as a corpus, and split that corpus.")
        cells = (record.get_field(column, str | int | float | None) for column in columns)
        prompt, response = (_convert_to_text(cell).replace("\r\n", "\n") for cell in cells)
        if splitting.strip_docstrings:
            response = re.sub(r"\n\s*\n", "\n", _DOCSTRING.sub("", response))
        yield Example(id=record.id, prompt=prompt, reference=response, text=response, work=work)


def _read_segment_examples(task: Task[CorpusSplitSettings]) -> Iterator[Example]:
    """Yield an example for each training segment. Its work is its document, unless `work_column` names one."""
    segments_directory = task.get_input("segments")
    encoder = load_prompt_encoder(task)
    works = {}
    if work_column := task.settings.splitting.work_column:
        records = read_records(resolve_source_files(task, "data"), task.settings.text_column)
        works = {record.id: work for record, work in _assign_works(records, work_column)}
    prompt_length = files.read_summary(segments_directory)["prompt_tokens"]
    for row in files.stream_rows(sorted(segments_directory.glob("train-*.parquet")), SegmentRow):
        yield Example(
            id=row["id"],
            text=row["text"],
            work=works.get(row["document"], row["document"]),
            token_ids=row["token_ids"],
            **encoder.split_segment(row["token_ids"], prompt_length),
        )
