"""The default reader, and functions that several readers share."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from parapo.config.settings import ReaderSettings
from parapo.evaluation.protocols import Item
from parapo.sources import readers
from parapo.sources.documents import Document, SourceFile, read_documents, read_records
from parapo.stage_settings.evaluation import ItemSelection


def read_questions(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return an item for each selected row that has a `prompt` and a `reference`. Other columns become `detail`."""
    items = []
    for record in read_records(source_files, "prompt"):
        detail = {
            column: value
            for column, value in record.row.items()
            if not (readers.is_same_column(column, "prompt") or readers.is_same_column(column, "reference"))
        }
        reference = str(record.get_field("reference", str | int | float))
        items.append(Item(id=record.id, prompt=record.get_field("prompt"), reference=reference, detail=detail))
    return selection.sample_items(items)


def partition_files(
    source_files: Sequence[SourceFile], matches_name: Callable[[str], bool]
) -> tuple[list[SourceFile], list[SourceFile]]:
    """Return the files whose lowercase name satisfies `matches_name`, and the other files."""
    matching_files = [file for file in source_files if matches_name(file.paths[0].name.lower())]
    return matching_files, [file for file in source_files if file not in matching_files]


def is_plain_text(file_name: str) -> bool:
    """Return whether the lowercase `file_name` is that of a file with one whole work, rather than with rows."""
    return file_name.endswith((".txt", ".md"))


def read_works(text_files: Sequence[SourceFile]) -> Iterator[Document]:
    """Yield the document in each nonempty plain-text file."""
    return read_documents(text_files, ReaderSettings(), Counter(), str)
