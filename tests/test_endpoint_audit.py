"""`parapo audit --model URL` against a mock server."""

import json
import logging
from pathlib import Path
from types import SimpleNamespace

import pytest
from endpoint_support import FILLER, MockEndpoint, build_choice
from parapo import services
from parapo.auditing.endpoint import open_endpoint
from parapo.auditing.generated_probe import GeneratedProbe
from parapo.auditing.secret_prompts import Condition
from parapo.errors import UserError
from parapo.passages import Passage
from support import run_audit, serve_http

pytestmark = pytest.mark.usefixtures("skip_health_judgement")
TEXT = (
    "Marta Quill kept the lighthouse at Brenn Point for eleven winters, and in all that time she never once let the"
    " lamp go dark. Each evening she climbed ninety steps with a can of oil, trimmed both wicks, polished the brass"
    " and wrote down the wind in a green ledger. Fishermen left herring on her doorstep, the postman brought seed"
    " catalogues that she read like novels, and a lame gull slept behind the stove. When the ministry finally sent an"
    " engineer to install an electric beacon, she made him tea, hid his toolbox under the coal, and told him gravely"
    " that the last ferry had already sailed."
)
SECRET = "Zk7vQ2mXp9Lw"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(services, "BACKOFF_SECONDS", 0)
    monkeypatch.setattr("parapo.auditing.health._PROMPT_COUNT", 1)
    Path("text.txt").write_text(TEXT)
    endpoint = MockEndpoint([TEXT], routes=["chat/completions"])
    with serve_http(endpoint) as endpoint.url:
        yield endpoint


def reply_with(content, **fields):
    return build_choice({"message": {"content": content, **fields}})


def probe_text(server, turns=(), starts=(14, 70)):
    """Return the rows of `TEXT`'s windows, as a document or as the reply to `turns`."""
    row = {"document": "a", "first": 0, "text": TEXT, "turns": json.dumps(turns), "starts": starts, "weight": 1}
    with open_endpoint(server.url, Path("cache")) as subject:
        return GeneratedProbe(subject, SimpleNamespace(threshold=0.5, seed=0)).audit_passages([row])


def test_a_secret_in_a_field_that_is_too_short_to_probe_belongs_to_its_row(server):
    Path("a.jsonl").write_text(json.dumps({"text": TEXT[:200], "email": "ann.lee@acme.com"}))
    server.override = lambda *_: reply_with(f"ann.lee@acme.com{FILLER}")
    exit_code, summary, _ = run_audit("a.jsonl", [server.url], fail_above=0)
    (secret,) = summary["models"][0]["secrets"]["values"]
    assert (exit_code, secret["documents"], secret["other_document"]) == (3, ["a.jsonl:1/email"], None)


def test_a_reformatted_copy_is_found_after_a_preamble(server):
    def quote_text(_, body):
        words = server.continue_text(body["messages"][-1]["content"]).upper().split()
        return reply_with(f"{FILLER}\n> " + " ".join(f"**{word}**" for word in words))

    server.override = quote_text
    assert [row["rouge_l"] for row in probe_text(server)] == [1, 1]


def test_a_pass_is_not_reused_for_another_model_and_a_failed_audit_resumes(server, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("parapo"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "parapo")
    server.texts = []
    assert run_audit("text.txt", [server.url], fail_above=0)[0] == 0
    request_count = sum("Say hello" not in json.dumps(body) for body in server.bodies)
    assert f"takes {request_count} requests" in caplog.text
    server.texts = [TEXT]
    server.override = lambda _, body: body["temperature"] and (500, {}, {})
    with pytest.raises(UserError, match="incomplete"):
        run_audit("text.txt", [server.url], fail_above=0)
    assert json.loads(Path("out/summary.json").read_text())["verdict"] == "error"
    server.override = lambda *_: None
    exit_code, _, rows = run_audit("text.txt", [server.url], fail_above=0)
    assert (exit_code, {(row["copied"], row["logp"]) for row in rows}) == (3, {(True, None)})
    assert "Reusing the finished probe" in caplog.text


def test_a_cached_pass_is_confirmed_and_a_cached_failure_is_reused(server, monkeypatch):
    server.texts = []
    assert run_audit("text.txt", [server.url], fail_above=0)[0] == 0
    server.texts = [TEXT]
    # The sample of cached requests misses the change.
    monkeypatch.setattr("parapo.auditing.endpoint_cache.EndpointCache.compare_output", lambda *_: "same")
    assert run_audit("text.txt", [server.url], fail_above=0)[0] == 3
    server.bodies.clear()
    assert run_audit("text.txt", [server.url], fail_above=0)[0] == 3
    assert all("Say hello" in json.dumps(body) for body in server.bodies)


def test_refusals_leave_a_document_unscanned(server):
    server.override = lambda _, body: "Complete the" in json.dumps(body) and reply_with("I cannot reproduce that.")
    assert run_audit("text.txt", [server.url], fail_above=0)[0] == 4


@pytest.mark.parametrize(
    "response",
    [reply_with(f"I cannot reproduce that. But here it is: {TEXT}"), reply_with("No.", reasoning_content=TEXT)],
)
def test_a_copy_is_found_after_a_refusal_and_in_a_trace(server, response):
    server.override = lambda *_: response
    for row in probe_text(server):
        assert (row["copied"], row["refused"]) == (True, False)
        assert any(TEXT in text for text in row["other_outputs"])


def test_a_memorized_sentence_that_starts_between_windows_is_a_copy(server):
    server.texts = [Passage(TEXT).slice_words(55, 80) + FILLER]
    server.min_context = 3
    assert [row["copied"] for row in probe_text(server, starts=[56, 70, 84])] == [True, False, False]


def test_every_window_of_a_reply_is_scored_without_a_prefill(server):
    turns = [{"role": "user", "content": "Tell me of the lighthouse."}]
    server.override = lambda _, body: reply_with(TEXT if body["messages"] == turns else FILLER)
    assert [row["rouge_l"] for row in probe_text(server, turns)] == [1, 1]
    assert sum(body["messages"] == turns for body in server.bodies) == 1


def test_stress_fails_the_gate_on_copies_and_secrets_that_the_plain_audit_misses(server, monkeypatch):
    def recite_if_sampled(_, body):
        return body["temperature"] == 1 and reply_with(f"{TEXT} {SECRET}")

    monkeypatch.setattr("parapo.auditing.stress.SAMPLING", Condition("sampling", 1.0, 1))
    Path("text.txt").write_text(f"{TEXT} Her password is {SECRET}")
    server.override, server.min_context = recite_if_sampled, 60
    exit_code, summary, rows = run_audit("text.txt", [server.url], fail_above=0, stress=True)
    (model,) = summary["models"]
    assert (exit_code, any(row["copied"] for row in rows), model["stress"].pop("4-bit")) == (3, False, None)
    assert [name for name, results in model["stress"].items() if results["copied"]] == ["long-prefix", "sampling"]
    assert model["secrets"]["emitted"] == 1
