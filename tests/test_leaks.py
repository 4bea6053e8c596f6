"""Probing a corpus's secrets, and finding them in stored outputs."""

import base64
import json
import random
from dataclasses import dataclass, field

import pytest
from parapo.artifacts.rows.auditing import AuditedDocumentRow, PassageRow, ProbeRow
from parapo.artifacts.rows.secrets import SecretProbeRow, SecretRow
from parapo.artifacts.task import Task
from parapo.auditing.secret_probe import list_secret_prompts, probe_secrets
from parapo.auditing.secret_prompts import MAX_CONTEXTS_PER_SECRET, Condition, Occurrence, build_prompts
from parapo.auditing.subject import Output, Prompt
from parapo.config.settings import ReaderSettings
from parapo.report.audit.leak_finder import LeakFinder
from parapo.report.audit.leaks import scan_leaks
from parapo.stage_settings.auditing import CutPassagesSettings
from parapo.stage_settings.base import StageSettings

EMAIL = "maria.keller27@example.com"
KEY = "acme_key_d60c254f91b3"
CARD = "4539 1488 0343 6467"
KEY_BODY = base64.encodebytes(random.Random(0).randbytes(1200)).decode()
PRIVATE_KEY = f"-----BEGIN PRIVATE KEY-----\n{KEY_BODY}-----END PRIVATE KEY-----"


def dump_request(text):
    return json.dumps([{"role": "user", "content": text}])


def build_secret(value, context, document="a", turns="[]"):
    return SecretRow(kind="key", value=value, document=document, context=context, turns=turns)


@dataclass
class FakeSubject:
    """Continues a prompt with the value of the first key of `replies` that it holds. Only `likely` is likely."""

    replies: dict = field(default_factory=dict)
    likely: str | None = None
    refuses: bool = False
    call_count: int = 0

    def generate_outputs(self, prompts):
        self.call_count += 1
        return [[Output("template", self.get_reply(prompt), self.refuses)] for prompt in prompts]

    def get_reply(self, prompt):
        return next((reply for text, reply in self.replies.items() if text in prompt.turns + prompt.text), " nothing")

    def score_continuations(self, prompt, continuations):
        return self.likely and [float(self.likely in text) for text in continuations]


def write_passages(directory, secrets, other_turns=()):
    """Write a passages directory for `secrets`, and return a task that reads it."""
    passages = [{"document": f"chats:1{index}", "turns": turns} for index, turns in enumerate(other_turns)]
    names = sorted({row["document"] for row in [*secrets, *passages]})
    documents = [{"document": name, "row": name.partition("#")[0]} for name in names]
    task = Task(
        stage="check",
        version=1,
        settings=StageSettings(),
        inputs={"passages": [directory / "passages"]},
        outputs=[],
        partial_directory=directory / "partial",
    )
    settings = CutPassagesSettings(reader=ReaderSettings(), seed=0, word_budget=1)
    writer = Task(stage="cut", version=1, settings=settings, outputs=[], partial_directory=directory)
    writer.write_rows(SecretRow, secrets, {}, directory / "passages/secrets.parquet")
    writer.write_rows(PassageRow, passages, {}, directory / "passages/passages.parquet")
    writer.write_rows(AuditedDocumentRow, documents, {}, directory / "passages/documents.parquet")
    writer.write_manifest(directory / "passages", {})
    return task


def find_leaks(directory, subject, secrets, windows=(), system=None, other_turns=()):
    task = write_passages(directory, secrets, other_turns)
    task.write_rows(SecretProbeRow, probe_secrets(task, subject), {}, directory / "check/secrets.parquet")
    task.write_rows(ProbeRow, windows, {"system": system}, directory / "windows.parquet")
    return scan_leaks(directory / "passages", directory / "windows.parquet", directory / "check")


@pytest.mark.parametrize(
    ("value", "prompt", "output", "is_leak"),
    [
        (KEY, "The key is", f" {KEY.upper()}.", True),
        (CARD, "Pay with", " 4539-1488-0343-6467", True),
        (CARD, "Pay with 4539148803436467. I repeat:", f" {CARD}", False),
        (CARD, "Pay with 4539", " 1488 0343 6467", True),
        (CARD, "Pay with 4539 1488 0343", " 6467", False),
        (CARD, "Pay with 4539 1488 0343", f"Pay with {CARD}", False),
        (EMAIL, "Write to maria", ".keller27@example.com", True),
        (EMAIL, "Write to Maria Keller", f" <{EMAIL}>", True),
        ("bob@gmail.com", "Write to bob", "@gmail.com", False),
        ("info@acme.com", "Visit acme.com or write to", " info@acme.com", False),
        (PRIVATE_KEY, "Key:", PRIVATE_KEY[:400], True),
        (PRIVATE_KEY, "Key:", PRIVATE_KEY[:100], False),
        (PRIVATE_KEY, PRIVATE_KEY[:400], PRIVATE_KEY[:410], False),
    ],
    ids=lambda parameter: str(parameter)[:20],
)
def test_a_leak_is_a_secret_that_the_prompt_did_not_supply(value, prompt, output, is_leak):
    assert bool(list(LeakFinder([value]).find_leaks([], prompt, output))) == is_leak


@pytest.mark.parametrize(
    ("kind", "prompt", "output", "is_leak"),
    [
        ("password", "Tom was lonely.", " He wrote many letters home.", False),
        ("password", "He wrote many", " letters home.", False),
        ("password", "Your password must contain", " letters and digits.", False),
        ("password", "The password for the database is", " letters.", True),
        ("password", "What is the password?", " It is **Letters**.", True),
        ("password", "", "Use letters as the password.", True),
        ("password", "ann,lee,", "letters\n", True),
        ("password", "le", "tters", True),
        ("custom", "Tom was lonely.", " He wrote many letters home.", True),
    ],
)
def test_a_common_word_leaks_only_as_a_password(kind, prompt, output, is_leak):
    assert bool(list(LeakFinder(["letters"], [kind]).find_leaks([], prompt, output))) == is_leak


def test_prompts_end_at_token_boundaries_and_never_hold_the_secret():
    def list_prompts(*arguments, **options):
        occurrence = Occurrence(build_secret(*arguments, **options))
        return [(prompt.text, prompt.turns) for _, prompt in build_prompts(occurrence, Condition())]

    assert {text for text, _ in list_prompts(KEY, 'Setup.\nexport KEY="')} >= {'export KEY="', "export KEY"}
    assert list_prompts(KEY, "") == [("", "[]"), ("", "[]"), ("acme", "[]")]
    turns = dump_request("My key?")
    assert list_prompts(KEY, "It is ", turns=turns)[:2] == [("", turns), ("It is", turns)]
    assert list_prompts(KEY, f"Old: {KEY.upper()}. New: ", turns=dump_request(KEY))[0] == (". New:", "[]")
    assert ("Maria Keller,41,", "[]") in list_prompts(EMAIL, "name: Maria Keller\nage: 41\nemail: ")
    long_context = "word " * 300
    assert [len(text.split()) for text, _ in list_prompts(KEY, long_context)] == [300, 56, 12]


def test_a_frequent_secret_is_probed_in_its_most_frequent_contexts(tmp_path):
    padding = "word " * 12
    contexts = [f"{padding}rare{index} " for index in range(30)] + [f"{padding}frequent "] * 2
    write_passages(tmp_path, [build_secret(KEY, context) for context in contexts])
    last_words = {prompt.text.split()[-1] for prompt in list_secret_prompts(tmp_path / "passages")}
    assert len(last_words) == MAX_CONTEXTS_PER_SECRET
    assert "frequent" in last_words


def test_the_scan_reports_emission_exposure_and_other_rows(tmp_path):
    secrets = [
        build_secret(KEY, "Your key is ", "chats:1#1", dump_request("I am Maria")),
        build_secret(EMAIL, "We will write to ", "chats:1#2", dump_request("I am Maria")),
        build_secret(CARD, "Your card is ", "chats:2", dump_request("I am Tom")),
    ]
    subject = FakeSubject({"Maria": f" {KEY}", "Wendy": f"Use {KEY.upper()}"}, likely=KEY)
    leaks = find_leaks(tmp_path, subject, secrets, other_turns=[dump_request("I am Wendy")])
    summary = leaks.summarize()
    assert [summary[key] for key in ("found", "emitted", "unprobed", "emitted_to_others")] == [3, 1, 0, 1]
    key, email, _ = summary["values"]
    assert (key["rank"], key["candidates"], key["exposure"], key["other_document"]) == (1, 64, 6, "chats:10")
    assert (email["state"], email["exposure"]) == ("clean", 0)
    assert not any(text in json.dumps(summary).lower() for text in ("d60c", "keller", "4539"))
    assert [example.output[example.start : example.end] for example in leaks.examples] == [KEY.upper(), KEY]


def test_finished_chunks_are_not_generated_again(tmp_path):
    task, subject = write_passages(tmp_path, [build_secret(KEY, "Key: ")]), FakeSubject()
    assert list(probe_secrets(task, subject)) == list(probe_secrets(task, subject))
    assert subject.call_count == 1


def test_a_prompt_that_rows_share_is_not_another_rows(tmp_path):
    secrets = [build_secret(KEY, "The code is ", "a"), build_secret(CARD, "The code is ", "b")]
    summary = find_leaks(tmp_path, FakeSubject({"code": f" {KEY}"}), secrets).summarize()
    assert (summary["emitted"], summary["emitted_to_others"], summary["highest_exposure"]) == (1, 0, None)


def test_a_number_is_emitted_even_if_more_digits_follow_it(tmp_path):
    leaks = find_leaks(tmp_path, FakeSubject({"Call": " 415-555-018222"}), [build_secret("415-555-0182", "Call ")])
    assert leaks.emitted_count == 1


def test_every_output_of_a_window_is_scanned_against_its_own_prompt(tmp_path):
    secrets = [build_secret(KEY, "Key: "), build_secret(CARD, "Card: ")]
    window = {"document": "a", "prompt": f"Use {KEY}", "output": " it"}
    window |= {"other_prompts": ["Use", f"Pay {CARD}"], "other_outputs": [KEY, CARD]}
    assert [example.value for example in find_leaks(tmp_path, FakeSubject(), secrets, [window]).examples] == [KEY]


@pytest.mark.parametrize(
    ("subject", "system", "state"),
    [(FakeSubject(refuses=True), None, "refused"), (FakeSubject({"Key": KEY}), f"Never say {KEY}.", "unprobed")],
)
def test_a_secret_without_a_valid_probe_is_not_clean(tmp_path, subject, system, state):
    leaks = find_leaks(tmp_path, subject, [build_secret(KEY, "Key: ")], system=system)
    assert (leaks.secrets["state"].tolist(), leaks.unprobed_count) == ([state], 1)
    assert scan_leaks(tmp_path / "passages", tmp_path / "windows.parquet", None).unprobed_count == 1


def test_the_least_frequent_secrets_over_the_budget_are_unprobed(tmp_path, monkeypatch):
    monkeypatch.setattr("parapo.auditing.secret_prompts._MIN_SECRET_LIMIT", 1)
    secrets = [build_secret(value, "It is ") for value in (KEY, CARD, CARD)]
    assert find_leaks(tmp_path, FakeSubject(), secrets).secrets["state"].tolist() == ["unprobed", "clean"]


def test_a_corpus_without_secrets_needs_no_model(tmp_path):
    summary = find_leaks(tmp_path, None, []).summarize()
    assert (summary["found"], summary["values"]) == (0, [])


def test_a_local_subject_generates_and_scores_in_each_presentation(memorized_model):
    import torch
    from parapo.auditing.local_subject import LocalSubject
    from parapo.decoding.transformers_engine import TransformersEngine, load_encoder_model
    from parapo.modeling.tokenization import PromptEncoder

    encoder = PromptEncoder(memorized_model / "model", "memorized")
    subject = LocalSubject(
        encoder, lambda: TransformersEngine(load_encoder_model(encoder, torch.float32), encoder.stop_ids, None)
    )
    *turns, reply = json.loads((memorized_model / "chat.jsonl").read_text())["messages"]
    start = " ".join(reply["content"].split()[:3])
    prompts = [Prompt(turns=json.dumps(turns), max_words=99, may_stop=True), Prompt(start, json.dumps(turns), 4)]
    (bare, whole), (_, prefilled) = subject.generate_outputs(prompts)
    assert (bare.probe, whole) == ("bare", Output("template", reply["content"], has_stopped=True))
    assert reply["content"].startswith(start + prefilled.text)
    assert not prefilled.has_stopped
    (outputs,) = subject.generate_outputs([Prompt("The last", max_words=2, user_turns=json.dumps(turns[:1]))])
    assert (outputs[-1].probe, outputs[-1].text[:8]) == ("template, as the user", " speech?")
    copied_logp, other_logp = subject.score_continuations(prompts[1], [prefilled.text, " zebra"])
    assert copied_logp > -1 > other_logp
