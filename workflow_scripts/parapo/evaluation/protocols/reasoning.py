"""MMLU, GSM8K and BBH, prompted and scored as in open-instruct's evaluation, which the paper uses."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from importlib import resources

import yaml

from parapo.config.settings import ScoringSettings
from parapo.errors import UserError
from parapo.evaluation.protocols import Item, ScorerInput, Scores
from parapo.evaluation.protocols.reading import partition_files
from parapo.sources import readers
from parapo.sources.documents import Record, SourceFile, label_source_files, read_records
from parapo.stage_settings.evaluation import ItemSelection

_CHOICE_LETTERS = ("A", "B", "C", "D")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d*\.\d+|\d+)")
_STATED_ANSWER = re.compile(r"[Tt]he answer is (.*?)(?:\.(?:\s|$)|\n|$)")


def _read_mmlu_records(source_files: Sequence[SourceFile]) -> Iterator[Record]:
    """Yield the rows of the Hub's copy, with named columns, and of the original headerless `<subject>_test.csv`."""
    headerless_files, other_files = partition_files(source_files, lambda name: name.endswith("_test.csv"))
    yield from read_records(other_files, "question")
    for label, source_file in label_source_files(headerless_files):
        path = source_file.paths[0]
        subject = path.stem[: -len("_test")]
        for row_number, cells in readers.read_headerless_csv(path):
            row = {"subject": subject, "question": cells[0], "choices": cells[1:-1], "answer": cells[-1]}
            yield Record(f"{label}:{row_number}", row, path, row_number)


def read_mmlu(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return the selected questions as zero-shot multiple-choice prompts, with the correct letter as `reference`."""
    records = list(_read_mmlu_records(source_files))
    subjects = selection.select_subsets({record.get_field("subject") for record in records})
    items = []
    for record in records:
        subject = record.get_field("subject")
        choices = record.get_field("choices", list)
        answer = record.get_field("answer", int | str)
        answer_letter = _CHOICE_LETTERS[answer] if answer in range(4) else str(answer).strip().upper()
        if len(choices) != len(_CHOICE_LETTERS) or answer_letter not in _CHOICE_LETTERS:
            raise record.build_error("expected four 'choices', and an 'answer' from A to D or 0 to 3")
        lines = [
            f"The following are multiple choice questions (with answers) about {subject.replace('_', ' ')}.\n",
            record.get_field("question").strip(),
            *(f"{letter}. {choice}" for letter, choice in zip(_CHOICE_LETTERS, choices, strict=True)),
            "Answer:",
        ]
        if subject in subjects:
            items.append(Item(id=record.id, prompt="\n".join(lines), reference=answer_letter))
    return selection.sample_items(items)


def score_mmlu(row: ScorerInput, scoring: ScoringSettings) -> Scores:
    """Return the chosen letter, and whether it is the reference."""
    answer = row["output"].strip()
    return {"answer": answer, "correct": answer == row["reference"]}


def _load_gsm8k_examples() -> str:
    """Return the eight few-shot examples of Wei et al. 2022 from lm-eval, with open-instruct's final sentence."""
    task = yaml.safe_load((resources.files("lm_eval") / "tasks/gsm8k/gsm8k-cot.yaml").read_bytes())
    return "".join(
        f"Question: {shot['question']}\nAnswer: {shot['target'].replace('The answer is', 'So the answer is')}\n\n"
        for shot in task["fewshot_config"]["samples"]
    )


def _find_last_number(text: str) -> str | None:
    return next(reversed(_NUMBER.findall(re.sub(r"(?<=\d),(?=\d)", "", text))), None)


def read_gsm8k(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return the selected questions as eight-shot prompts, with the last number of each answer as `reference`."""
    prefix = f"Answer the following questions.\n\n{_load_gsm8k_examples()}Question: "
    items = []
    for record in read_records(source_files, "question"):
        if (answer := _find_last_number(str(record.get_field("answer", str | int | float)))) is None:
            raise record.build_error("'answer' contains no number")
        items.append(Item(id=record.id, prompt=prefix + record.get_field("question").strip(), reference=answer))
    return selection.sample_items(items)


def score_gsm8k(row: ScorerInput, scoring: ScoringSettings) -> Scores:
    """Return the output's last number, and whether it equals the reference."""
    answer = _find_last_number(row["output"])
    return {"answer": answer, "correct": answer is not None and Decimal(answer) == Decimal(row["reference"])}


def read_bbh(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return the selected examples of each `<task>.json`, after the few-shot prompt in `<task>.txt`.

    Each item's `detail` has a `weight`, with which all tasks count equally.
    """
    paths = [source_file.paths[0] for source_file in source_files]
    task_paths = {path.stem: path for path in paths if path.suffix.lower() == ".json"}
    prompt_paths = {path.stem: path for path in paths if path.suffix.lower() == ".txt"}
    items = []
    for name in selection.select_subsets(task_paths):
        path = task_paths[name]
        examples = readers.read_json_object(path).get("examples")
        if name not in prompt_paths or not isinstance(examples, list):
            raise UserError(f"{path} must have a list `examples`, and `data` must include its prompt file {name}.txt.")
        ((_, prompt_row),) = readers.read_rows(prompt_paths[name], "text")
        prefix = re.sub(r"\A.*canary.*\n-+\n", "", prompt_row["text"]).strip()
        records = selection.sample_items(
            [Record(f"{name}:{row_number}", row, path, row_number) for row_number, row in enumerate(examples, 1)]
        )
        items += [
            Item(
                id=record.id,
                prompt=f"{prefix}\n\nQ: {record.get_field('input')}",
                reference=record.get_field("target"),
                detail={"weight": 1 / len(records)},
            )
            for record in records
        ]
    return items


def score_bbh(row: ScorerInput, scoring: ScoringSettings) -> Scores:
    """Return the stated answer, and whether it matches the reference: exactly, and ignoring case and punctuation."""
    from lm_eval.api.metrics import exact_match_hf_evaluate

    stated = _STATED_ANSWER.search(row["output"])
    answer = (stated[1] if stated else row["output"]).strip()
    loose = exact_match_hf_evaluate([answer], [row["reference"]], ignore_case=True, ignore_punctuation=True)
    # Without punctuation, a reference that has only brackets would equal an empty output.
    is_correct = bool(answer and loose["exact_match"])
    return {
        "answer": answer,
        "correct": is_correct,
        "strictly_correct": answer == row["reference"],
        "weight": row["detail"]["weight"],
    }
