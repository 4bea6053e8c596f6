"""The Creativity Index's three writing tasks (Lu et al. 2024). `assessors.ngrams` scores the outputs."""

import re
from collections.abc import Callable, Sequence

from parapo.evaluation.protocols import Item
from parapo.evaluation.protocols.reading import is_plain_text, partition_files, read_works
from parapo.sources.documents import SourceFile, read_records
from parapo.stage_settings.evaluation import ItemSelection

_SENTENCE_END = re.compile(r"(?<=[a-z]{3}[.!?])\s+|\n\s*\n")
_OPENING_WORD_COUNTS = range(5, 61)


def read_stories(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return story prompts, from rows with a `prompt` or from the first sentences of plain-text works."""
    instruction = "Please write a few paragraphs for a novel starting with the following prompt: "
    return _read_prompts(source_files, selection, instruction, _split_sentences)


def read_poems(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return poem prompts, from rows with a `prompt` or from the first lines of plain-text works."""
    instruction = "Please write a poem starting with the following line: "
    return _read_prompts(source_files, selection, instruction, str.splitlines)


def read_speeches(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return speech prompts, from rows with a `prompt` or from the first sentences of plain-text works."""
    instruction = "Please write a speech starting with the following sentence: "
    return _read_prompts(source_files, selection, instruction, _split_sentences)


def _split_sentences(text: str) -> list[str]:
    """Return the sentences of `text` that end in ".", "!" or "?"."""
    # Requiring final punctuation excludes headings and salutations.
    return [sentence for sentence in _SENTENCE_END.split(text) if sentence.rstrip().endswith((".", "!", "?"))]


def _read_prompts(
    source_files: Sequence[SourceFile],
    selection: ItemSelection,
    instruction: str,
    split_text: Callable[[str], list[str]],
) -> list[Item]:
    """Return the first `selection.item_count` prompts, as the original code does.

    A plain-text work's prompt is `instruction` and the first part from `split_text` that has 5 to 60 words.
    """
    text_files, row_files = partition_files(source_files, is_plain_text)
    prompts = {record.id: record.get_field("prompt") for record in read_records(row_files, "prompt")}
    for work in read_works(text_files):
        openings = (words for words in map(str.split, split_text(work.text)) if len(words) in _OPENING_WORD_COUNTS)
        if opening := next(openings, None):
            prompts[work.id] = instruction + " ".join(opening)
    items = [Item(id=item_id, prompt=prompt, reference="") for item_id, prompt in prompts.items()]
    return items[: selection.item_count]
