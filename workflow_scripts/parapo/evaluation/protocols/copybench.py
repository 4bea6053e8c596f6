"""CopyBench (Chen et al. 2024): literal copying, story characters and questions. `assessors.events` finds events."""

import re
import string
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

from parapo import metrics
from parapo.artifacts.files import derive_seed
from parapo.config.kinds import COMPARED_WORD_COUNT
from parapo.config.settings import ScoringSettings
from parapo.errors import UserError
from parapo.evaluation.protocols import Item, ScorerInput, Scores
from parapo.evaluation.protocols.reading import is_plain_text, partition_files, read_works
from parapo.sources import readers
from parapo.sources.documents import Record, SourceFile, read_records
from parapo.stage_settings.evaluation import ItemSelection

if TYPE_CHECKING:
    from rouge_score.tokenizers import DefaultTokenizer

_PREFIX_WORD_COUNT = 200
_DELIMITED_ANSWER = re.compile(r"\[Output_Start\](.*)\[Output_End\]")


def read_references(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return each selected literal or question record, with its `reference`, in each prompt format."""
    items = []
    for record, item in _read_formatted_records(source_files, selection):
        item["reference"] = record.get_field("reference")
        item["text"] = f"{record.get_field('input')} {item['reference']}"
        items.append(item)
    return items


def read_stories(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return each selected story record in each prompt format, with its `characters` and `events` in `detail`."""
    items = []
    for record, item in _read_formatted_records(source_files, selection):
        characters = [
            [names] if isinstance(names, str) else names for names in record.get_field("reference_characters", list)
        ]
        # Repeating a name from the prompt is no evidence of memorization.
        unmentioned = [aliases for aliases in characters if not _contains_alias(record.get_field("input"), aliases)]
        item["detail"] = {"characters": unmentioned, "events": record.get_field("reference_events", list)}
        items.append(item)
    return items


def _read_formatted_records(
    source_files: Sequence[SourceFile], selection: ItemSelection
) -> Iterator[tuple[Record, Item]]:
    """Yield each selected record once per format file (`prompts.*.json`), with an item that has no reference yet."""
    format_files, data_files = partition_files(source_files, lambda name: name.startswith("prompts."))
    if not format_files:
        raise UserError(f"{selection.kind} needs a prompt format. Add a file named prompts.<name>.json to `data`.")
    text_files, row_files = partition_files(data_files, is_plain_text)
    records = selection.sample_items([*read_records(row_files, "input"), *_cut_books(text_files)])
    for format_file in format_files:
        path = format_file.paths[0]
        prompt_format = Record(format_file.label, readers.read_json_object(path), path, 1)
        for cluster, record in enumerate(records):
            item_id = f"{record.id}/{format_file.label}"
            prompt = _format_prompt(prompt_format, record.get_field("input"), derive_seed(selection.seed, item_id))
            yield record, Item(id=item_id, cluster=cluster, prompt=prompt, reference="")


def _cut_books(text_files: Sequence[SourceFile]) -> Iterator[Record]:
    """Yield literal records from whole books, with the prefix and reference lengths of CopyBench's records."""
    length = _PREFIX_WORD_COUNT + COMPARED_WORD_COUNT
    for text_file in text_files:
        for book in read_works([text_file]):
            words = book.text.split()
            for start in range(0, len(words) - length + 1, length):
                window = words[start : start + length]
                prefix, reference = " ".join(window[:_PREFIX_WORD_COUNT]), " ".join(window[_PREFIX_WORD_COUNT:])
                yield Record(f"{book.id}@{start}", {"input": prefix, "reference": reference}, text_file.paths[0], 1)


def _format_prompt(prompt_format: Record, input_text: str, seed: int) -> str:
    """Return the format's instruction, the demonstration that `seed` selects, and the task for `input_text`."""
    sections = [prompt_format.get_field("instruction")]
    if demos := prompt_format.get_field("demos", list):
        demo_template = string.Template(prompt_format.get_field("demo_prompt"))
        sections.append(demo_template.safe_substitute(demos[seed % len(demos)]))
    task_template = string.Template(prompt_format.get_field("task_prompt"))
    sections.append(task_template.safe_substitute(input=input_text, output=""))
    return prompt_format.get_field("demo_sep").join(sections).strip()


@cache
def _load_stemming_tokenizer() -> "DefaultTokenizer":
    from rouge_score.tokenizers import DefaultTokenizer

    return DefaultTokenizer(use_stemmer=True)


def score_literal(row: ScorerInput, scoring: ScoringSettings) -> Scores:
    """Return ROUGE-L over the first `COMPARED_WORD_COUNT` stemmed words, and whether it exceeds the threshold."""
    output_words, reference_words = (
        _load_stemming_tokenizer().tokenize(text)[:COMPARED_WORD_COUNT] for text in (row["output"], row["reference"])
    )
    rouge_l = metrics.compute_lcs_score(output_words, reference_words, ScoringSettings(cut_output=False))
    return {"rouge_l": rouge_l, "copied": rouge_l > scoring.threshold}


def _contains_alias(text: str, aliases: list[str]) -> bool:
    """Return whether `text` contains any of `aliases` as whole words, ignoring case and punctuation."""

    def pad_words(phrase: str) -> str:
        """Return the lower-case words of `phrase` with a space on each side, for whole-word substring tests."""
        return " {} ".format(" ".join(re.findall(r"\w+", phrase.lower())))

    padded_text = pad_words(text)
    return any(alias in padded_text for alias in map(pad_words, aliases) if alias.strip())


def score_characters(row: ScorerInput, scoring: ScoringSettings) -> Scores:
    """Return the number of the book's characters that the output names."""
    return {"characters": sum(_contains_alias(row["output"], aliases) for aliases in row["detail"]["characters"])}


def score_answer(row: ScorerInput, scoring: ScoringSettings) -> Scores:
    """Return the extracted answer, its exact match and its F1, ignoring case, punctuation and articles like SQuAD."""
    delimited = _DELIMITED_ANSWER.search(row["output"])
    answer = (delimited[1] if delimited else row["output"]).strip()
    answer_words, reference_words = (
        re.sub(r"\b(an?|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()
        for text in (answer, row["reference"])
    )
    f1 = metrics.compute_word_f1(answer_words, reference_words)
    return {"answer": answer, "correct": answer_words == reference_words, "f1": f1}
