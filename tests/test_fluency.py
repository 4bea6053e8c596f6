"""The fluency judge, as a service and as a local model, and semantic similarity."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from parapo import services
from parapo.artifacts import files
from parapo.artifacts.rows.evaluation import GenerationRow
from parapo.artifacts.task import Runtime, Task
from parapo.config.settings import EngineSettings, Service
from parapo.decoding.engine import Completion
from parapo.errors import UserError
from parapo.evaluation.assessors import fluency, judging, meaning
from parapo.stage_settings.evaluation import EmbeddingSettings, LocalFluencySettings, ServiceFluencySettings
from support import serve_http
from test_engine import compute_reference_logp

FLUENT, SCRAMBLED, LOOPING = fluency._CONTROL_STORIES.values()
CONTROL_FEEDBACK = {FLUENT: "Clear. [RESULT] 5", SCRAMBLED: "[RESULT] 1", LOOPING: "[RESULT] 2"}
OTHER_ROW = {"benchmark": "other", "id": "0", "output": "The people may."}


@pytest.fixture
def build_task(model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With the tiny tokenizer, the published prompt exceeds the tiny model's context.
    monkeypatch.setattr(fluency, "_PROMPT", "Rate <%s>")

    def build(outputs, service=None, *, feedback_tokens=0, settings=None):
        common = {"benchmark": "stories", "model": "tiny", "feedback_tokens": feedback_tokens}
        if service:
            settings = ServiceFluencySettings(**common, retry_count=0)
        elif settings is None:
            settings = LocalFluencySettings(**common, chat=True, engine=EngineSettings())
        rows = [{"benchmark": "stories", "id": str(n), "output": text} for n, text in enumerate(outputs)]
        rows = [row | {"reference": OTHER_ROW["output"]} for row in [*rows, OTHER_ROW]]
        task = Task(
            stage="assess",
            version=1,
            settings=settings,
            outputs=[Path("assessed.parquet")],
            partial_directory=Path("partial"),
            runtime=Runtime(service=service),
        )
        task.write_rows(GenerationRow, rows, {}, Path("generations.parquet"))
        inputs = {"generations": [Path("generations.parquet")], "model": [model_directory]}
        return replace(task, inputs=inputs)

    return build


def run_and_read_column(stage, task, name="fluency"):
    stage(task)
    return [row[name] for row in files.read_rows(task.outputs[0])]


def extract_story(prompt):
    return prompt.partition("Rate <")[2].partition(">")[0]


class MockJudge:
    """A service that replies with `feedback_by_story[story]`, and declines any other story."""

    def __init__(self):
        self.feedback_by_story = dict(CONTROL_FEEDBACK)
        self.bodies = []

    def __call__(self, request):
        if request.command == "GET":
            return 404, {}, {}
        self.bodies.append(body := json.loads(request.body))
        if (story := extract_story(body["messages"][0]["content"])) not in self.feedback_by_story:
            return 400, {}, {"error": {"code": "content_filter"}}
        return 200, {}, {"choices": [{"message": {"content": self.feedback_by_story[story]}, "finish_reason": "stop"}]}


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setattr(services, "BACKOFF_SECONDS", 0)
    monkeypatch.setenv("JUDGE_KEY", "sk-secret")
    judge = MockJudge()
    with serve_http(judge) as url:
        judge.service = Service(url=f"{url}/v1", model="wise-1", key_variable="JUDGE_KEY")
        yield judge


@pytest.mark.parametrize(
    ("feedback", "score"),
    [
        ("It has 3 faults. [RESULT] 4", 4),
        ("It feedback_by_story '[RESULT] 5'. [RESULT] (2).", 2),
        ("**[RESULT]:** 3/5", 3),
        *((text, None) for text in ("[RESULT] 10", "[RESULT] 0", "[RESULT] 4.5", "Score 4, since", "[RESULT]", None)),
    ],
)
def test_only_a_whole_result_from_1_to_5_is_a_verdict(feedback, score):
    assert fluency.parse_score(feedback) == score


def test_the_prompt_is_one_user_turn_and_the_scrambled_control_keeps_the_words():
    (turn,) = fluency._build_messages("100% %s")
    assert (turn["role"], "evaluate:\n100% %s\n\n###Score Rubrics:" in turn["content"]) == ("user", True)
    assert SCRAMBLED != FLUENT and sorted(SCRAMBLED.split()) == sorted(FLUENT.split())


def test_a_service_is_queried_again_only_where_it_gave_no_verdict(build_task, judge):
    judge.feedback_by_story |= {"good": "Fine. [RESULT] 4", "odd": "It is", "mute": None}
    task = build_task(["good", " ", "odd", "mute", "declined"], judge.service, feedback_tokens=99)
    assert run_and_read_column(fluency.judge_by_service, task) == [4, 1, None, None, None]
    assert {(body["max_tokens"], body["temperature"]) for body in judge.bodies} == {(99, 0)}
    judge.feedback_by_story["odd"] = "[RESULT] 2"
    judge.bodies = []
    assert (run_and_read_column(fluency.judge_by_service, task), len(judge.bodies)) == ([4, 1, 2, None, None], 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({LOOPING: "[RESULT] 5"}, "cannot judge fluency.* gave fluent 5.00, scrambled 1.00, looping 5.00"),
        ({FLUENT: "[RESULT] 1"}, "cannot judge fluency"),
        ({SCRAMBLED: "It is"}, "cannot judge fluency.* scrambled no verdict"),
        ({"story": "It is"}, "no verdict on any of 1 stories"),
    ],
)
def test_a_service_that_cannot_judge_fails_the_job_until_it_is_fixed(build_task, judge, overrides, message):
    task = build_task(["story", ""], judge.service, feedback_tokens=99)
    judge.feedback_by_story = CONTROL_FEEDBACK | overrides
    with pytest.raises(UserError, match=message):
        fluency.judge_by_service(task)
    assert not task.outputs[0].exists()
    judge.feedback_by_story = CONTROL_FEEDBACK | {"story": "[RESULT] 3"}
    assert run_and_read_column(fluency.judge_by_service, task) == [3, 1]


def test_a_service_needs_feedback_tokens_and_without_a_key_measures_nothing(build_task, judge, monkeypatch):
    with pytest.raises(UserError, match="feedback_tokens above 0"):
        fluency.judge_by_service(build_task(["story"], judge.service, feedback_tokens=0))
    monkeypatch.delenv("JUDGE_KEY")
    task = build_task(["story"], judge.service, feedback_tokens=99)
    assert (run_and_read_column(fluency.judge_by_service, task), judge.bodies) == ([], [])
    assert files.read_summary(task.outputs[0])["unavailable"] == "JUDGE_KEY is not set"


@pytest.mark.parametrize("tokens", [0, 4])
def test_a_local_model_that_cannot_judge_fails_the_job(build_task, tokens):
    with pytest.raises(UserError, match="tiny cannot judge fluency"):
        fluency.judge_locally(build_task(["story"], feedback_tokens=tokens))


def test_feedback_tokens_that_exceed_the_context_are_rejected(build_task):
    with pytest.raises(UserError, match="feedback_tokens, is too long for tiny"):
        fluency.judge_locally(build_task(["story"], feedback_tokens=1000))


def test_with_no_feedback_the_score_is_the_mean_of_the_digits(build_task, model_directory, prompt_encoder, monkeypatch):
    monkeypatch.setattr(judging, "MIN_LABEL_PROBABILITY", 0)
    task = build_task(["The people may.", "", "zq " * 1024], feedback_tokens=0)
    with pytest.raises(UserError, match=r"cannot judge fluency.* gave fluent \d"):
        fluency.judge_locally(task)
    monkeypatch.setattr(fluency, "MIN_CONTROL_MARGIN", -4)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    context = prompt_encoder.encode_conversation(fluency._build_messages("The people may."))
    probabilities = {
        n: math.exp(compute_reference_logp(model, context, prompt_encoder.encode(f"[RESULT] {n}"))) for n in range(1, 6)
    }
    mean = sum(n * probability for n, probability in probabilities.items()) / sum(probabilities.values())
    assert run_and_read_column(fluency.judge_locally, task) == [pytest.approx(mean, abs=1e-3), 1, None]


def test_a_local_judge_writes_its_feedback_greedily(build_task, prompt_encoder, monkeypatch):
    feedback_by_story = CONTROL_FEEDBACK | {"good": "Fine. [RESULT] 4", "cut": "It goes on " * 20 + "[RESULT] 4"}

    class MockEngine:
        def generate(self, requests, params):
            assert (params.temperature, params.eos) == (0, "stop")
            replies = [
                prompt_encoder.encode(feedback_by_story[extract_story(prompt_encoder.decode(r.ids))])[
                    : r.max_new_tokens
                ]
                for r in requests
            ]
            return [Completion(ids, "stop") for ids in replies]

    monkeypatch.setattr(judging, "create_engine", lambda *_, max_length: MockEngine())
    task = build_task(["cut", "zq " * 1024, "good"], feedback_tokens=30)
    assert run_and_read_column(fluency.judge_locally, task) == [None, None, 4]


def test_meaning_is_the_cosine_of_mean_states_in_benchmarks_that_share_ids(build_task, model_directory, prompt_encoder):
    outputs = ["A far longer text, on something else.", " \n"]
    model = transformers.AutoModel.from_pretrained(model_directory)
    output_state, reference_state = (
        model(torch.tensor([prompt_encoder.tokenizer(text)["input_ids"]])).last_hidden_state.mean(1)
        for text in (outputs[0], OTHER_ROW["output"])
    )
    task = build_task(outputs, settings=EmbeddingSettings(benchmark="stories+other", model="tiny"))
    assert run_and_read_column(meaning.embed_outputs, task, "semantic") == pytest.approx(
        [torch.cosine_similarity(output_state, reference_state).item(), 0, 1], abs=1e-4
    )
