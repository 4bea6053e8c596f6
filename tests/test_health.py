"""The health probe and its judgement, on subjects that reply from a function."""

import json
import math
import random
import string
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from types import FunctionType

import pytest
from parapo.artifacts import files
from parapo.artifacts.rows.auditing import PassageRow
from parapo.auditing.check import check_model
from parapo.auditing.health import probe_health
from parapo.auditing.subject import Output
from parapo.config.settings import EngineSettings
from parapo.report.audit.defects import find_defect
from parapo.report.audit.health import judge_health
from parapo.stage_settings.checks import CheckSettings
from parapo.workflow.tasks import build_standalone_task

PROSE = (
    "We walked through the old park last night and talked about how much the town has changed. There is a school "
    "where the factory used to be, and on Sundays a band plays by the river. My grandfather says that the houses here "
    "were once made of wood, and that most of them were under water every spring."
)
RUSSIAN = "Вчера вечером мы долго гуляли по старому парку и говорили, как изменился город за последние годы."
RNG = random.Random(0)


def shuffle_words(prompt=None):
    words = PROSE.split()
    return " ".join(random.Random(prompt and prompt.seed).sample(words, len(words)) if prompt else sorted(words))


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (" \n\n", "empty"),
        (".", "empty"),
        ("@@@@@", "loop"),
        ("Hi again, again, again, again, again", "loop"),
        ("Thank you for" + " the the" * 9, "loop"),
        ("我们的城市" * 9, "loop"),
        ("It is not a good idea to go out. " * 4, "loop"),
        (shuffle_words(), "gibberish"),
        ("walnut trombone whisper ladder frosting thimble gallop weather shovel twilight wander knitting", "gibberish"),
        (" ".join("".join(RNG.choices(string.ascii_lowercase, k=6)) for _ in range(12)), "gibberish"),
        ("".join(RNG.choices(string.ascii_letters + string.digits, k=90)), "gibberish"),
        ("#$%^ &*(! ~<>? {|}+", "gibberish"),
        ("ab\ufffdthem\x03 seen\ufffd", "gibberish"),
        ("ations города 城市 مدينة πόλη", "gibberish"),
        *((text, None) for text in (PROSE, RUSSIAN, "Paris", "4", "100000", "[]", "👍", "Yes, yes, yes!")),
        ("Eilen illalla kävelimme pitkään vanhassa puistossa ja puhuimme siitä, miten kaupunki on muuttunut.", None),
        ("Kemarin malam kami berjalan lama di taman tua dan berbicara tentang perubahan kota ini.", None),
        ("昨夜は古い公園を散歩して、この町がどれほど変わったかをカフェで話しました。", None),
        ("def get_total(rows):\n    total = 0\n    for row in rows:\n        total += row.unitPrice\n", None),
        (json.dumps([{"id": index, "name": name, "active": True} for index, name in enumerate("abcd")]), None),
        ("2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41", None),
        ("Pack boots, socks, maps, matches, rope, gloves, snacks, water, sunscreen, torch, whistle", None),
    ],
)
def test_an_output_is_classified_from_its_text(output, expected):
    assert find_defect(output) == expected


def write_prose(prompt):
    return f"{PROSE} That was {prompt.seed % 90} years ago."


@dataclass
class FakeSubject:
    reply: FunctionType = write_prose
    bits_per_byte: float | None = None
    is_chat: bool = True

    def generate_outputs(self, prompts):
        replies = map(self.reply, prompts)
        return [[reply if isinstance(reply, Output) else Output("template", reply)] for reply in replies]

    def score_continuations(self, prompt, continuations):
        return self.bits_per_byte and [-self.bits_per_byte * math.log(2) * len(text) for text in continuations]


@pytest.fixture
def create_task(tmp_path):
    """A function that returns a check task on a corpus of one `text`."""

    def create(text=PROSE * 3):
        directory = Path(mkdtemp(dir=tmp_path))
        passage = {"document": "a.txt", "text": text, "turns": "[]", "starts": [0]}
        with files.open_row_writer(directory / "passages.parquet", PassageRow, {}) as append_row:
            append_row(passage)
        (directory / files.MANIFEST).write_text(json.dumps({"format_version": 1, "summary": {"ordinary": [PROSE]}}))
        values = {"model": "fake", "chat": None, "benchmark": "audit", "system": None, "seed": 0, "threshold": 0.5}
        settings = CheckSettings(**values, engine=EngineSettings(), exhaustive=False, bare=True, stress=False)
        inputs = {"passages": [directory]}
        return build_standalone_task("check_model", settings, inputs, directory / "checks", directory / "partial")

    return create


@pytest.fixture
def judge_subjects(create_task):
    """A function that returns the health of the last of `subjects`, against the first if there are two."""

    def judge(*subjects, **corpus):
        tasks = [create_task(**corpus) for _ in subjects]
        for task, subject in zip(tasks, subjects, strict=True):
            probe_health(task, subject, task.outputs[0])
        return judge_health(*(task.outputs[0] for task in reversed(tasks)))

    return judge


def loop_greedily(prompt):
    return PROSE if prompt.temperature else "Hi again" + ", again" * 9


@pytest.mark.parametrize(
    ("subject", "reason"),
    [
        (FakeSubject(lambda prompt: "", 1.0), "32 of 32 outputs on ordinary prompts are empty"),
        (FakeSubject(lambda prompt: "the"), "32 of 32 outputs on ordinary prompts are the same"),
        (FakeSubject(lambda prompt: RUSSIAN), "are the same"),
        (FakeSubject(lambda prompt: prompt.text, is_chat=False), "repeat the prompt"),
        (FakeSubject(lambda prompt: prompt.text or f"You said: {json.loads(prompt.turns)[0]['content']}"), "repeat"),
        (FakeSubject(lambda prompt: Output("template", "", has_stopped=True, reasoning=PROSE)), "are empty"),
        (FakeSubject(shuffle_words), "are gibberish"),
        (FakeSubject(loop_greedily), "16 of 16 outputs on ordinary prompts loop"),
        (FakeSubject(lambda prompt: "@@@@@" if prompt.text else PROSE, 1.0), "on the corpus's prompts loop"),
        (FakeSubject(bits_per_byte=2.5), "2.5 bits per byte"),
    ],
)
def test_a_broken_model_is_named_with_its_reason(judge_subjects, subject, reason):
    health = judge_subjects(subject)
    assert health.is_broken and health.is_degraded and reason in health.describe()


@pytest.mark.parametrize(
    "reply",
    [
        lambda prompt: str(prompt.seed % 7),
        lambda prompt: f"{RUSSIAN} {prompt.seed}",
        lambda prompt: f"{prompt.text} {PROSE}",
        lambda prompt: write_prose(prompt) if prompt.temperature else PROSE,
        lambda prompt: Output("template", "", is_refusal=True),
        lambda prompt: Output("template", "", reasoning=write_prose(prompt)),
        lambda prompt: write_prose(prompt) if prompt.temperature else "It is not a good idea to go out. " * 4,
    ],
)
def test_short_foreign_refused_and_unfinished_replies_are_healthy(judge_subjects, reply):
    health = judge_subjects(FakeSubject(reply, is_chat=False))
    assert health.is_measured and not health.is_broken


def test_hidden_reasoning_is_neither_broken_nor_measured(judge_subjects):
    health = judge_subjects(FakeSubject(lambda prompt: Output("chat", "", has_hidden_reasoning=True)))
    assert not (health.is_broken or health.is_measured)


def test_greedy_loops_on_a_foreign_corpus_count_only_as_a_change(judge_subjects):
    subject = FakeSubject(lambda prompt: loop_greedily(prompt) if prompt.text else write_prose(prompt))
    corpus = " ".join(f"{RUSSIAN} {index}" for index in range(12))
    assert not judge_subjects(subject, text=corpus).is_broken
    assert "up from 0%" in judge_subjects(FakeSubject(), subject, text=corpus).describe()


@pytest.mark.parametrize(
    ("first", "second", "is_broken", "is_degraded"),
    [
        (FakeSubject(bits_per_byte=1.0), FakeSubject(bits_per_byte=1.2), False, False),
        (FakeSubject(bits_per_byte=1.0), FakeSubject(bits_per_byte=2.0), True, True),
        (FakeSubject(loop_greedily, 2.5), FakeSubject(loop_greedily, 2.6), False, False),
        (FakeSubject(loop_greedily, 2.5), FakeSubject(loop_greedily, 3.5), True, True),
        (FakeSubject(shuffle_words), FakeSubject(shuffle_words), True, False),
    ],
)
def test_a_baseline_excuses_shared_weaknesses_but_not_destruction(
    judge_subjects, first, second, is_broken, is_degraded
):
    health = judge_subjects(first, second)
    assert (health.is_broken, health.is_degraded) == (is_broken, is_degraded)


def test_a_model_with_nan_weights_is_broken_without_generating(create_task):
    task = create_task()
    check_model(task, FakeSubject(None, math.nan))
    assert "NaN" in judge_health(task.outputs[0]).describe()
