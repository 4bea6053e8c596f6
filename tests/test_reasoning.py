"""Audits, benchmarks, paraphrasing and judging use a reasoning model's reply, and never its think block."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from parapo import services
from parapo.auditing.auditor import Auditor
from parapo.config.output_params import OutputParams
from parapo.config.settings import ParaphraseFilters, SamplingSettings, Service
from parapo.decoding.chat import (
    UNFINISHED_REASONING,
    ChatReply,
    ChatRequest,
    EngineChatClient,
    ServiceChatClient,
    build_user_turn,
)
from parapo.decoding.engine import Completion
from parapo.errors import UserError
from parapo.evaluation.assessors.judging import LocalJudge
from parapo.evaluation.generate import TextRequest, answer_prompts, generate_texts
from parapo.modeling.tokenization import PromptEncoder
from parapo.pairs.filters import get_rejection_reason

QUESTION = "Where is the key?"
TRACE = "The owner described the house last week, so I recall that description and select the one relevant room."
REPLY = "The spare key lies under the third blue flower pot behind the old garden shed, next to a rusty ladder."
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
CHANNEL_TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|turn|>assistant{% endif %}"
    "{{ '<|channel|>final<|message|>' if m.role == 'assistant' else '\n' }}{{ m.content }}<|end|>{% endfor %}"
)
THINK_FORMAT = "\n<think>\n{}\n</think>\n\n"
FORMATS = {
    "opened by the model": (TURNS, "\n", THINK_FORMAT),
    "opened by the template": (TURNS, "\n<think>\n", THINK_FORMAT),
    "channels": (CHANNEL_TURNS, "", "<|channel|>analysis<|message|>{}<|turn|>assistant<|channel|>final<|message|>"),
}


class ScriptedEngine:
    """An engine that predicts the rest of `text` after any prefix of it, and only "?" after other tokens."""

    masks_tokens = False

    def __init__(self, encoder, text):
        self.encoder = encoder
        self.text = text

    def predict_ids(self, ids):
        prefix = self.encoder.decode(ids, keep_special=True)
        rest = self.text.removeprefix(prefix) if self.text.startswith(prefix) else "?"
        return self.encoder.encode_batch([rest], parse_special=True)[0]

    def generate(self, requests, params):
        return [Completion(self.predict_ids(request.ids)[: request.max_new_tokens], "stop") for request in requests]

    def compute_token_statistics(self, sequences):
        matches = [self.predict_ids(context)[: len(target)] == target for context, target in sequences]
        return [
            np.tile([[0.0], [1.0], [0.0]] if is_match else [[-9.0], [0.0], [-9.0]], len(target))
            for is_match, (_, target) in zip(matches, sequences, strict=True)
        ]

    def score_targets(self, sequences):
        return [statistics[0].sum() for statistics in self.compute_token_statistics(sequences)]

    def compute_next_logps(self, contexts, token_ids):
        return [self.score_targets([(context, [token_id]) for token_id in token_ids]) for context in contexts]


@pytest.fixture(scope="module", params=FORMATS)
def reasoner(request, model_directory):
    """An encoder, and a function that returns an engine whose answer to `QUESTION` is a trace and a reply."""
    turns_template, prompt_end, block_format = FORMATS[request.param]
    encoder = PromptEncoder(model_directory, "reasoner")
    encoder.max_length = 1024
    encoder.tokenizer.chat_template = (
        turns_template + "{% if add_generation_prompt %}<|turn|>assistant" + prompt_end + "{% endif %}"
    )

    def create_engine(reply):
        """With a `reply` of None, the output ends inside the think block."""
        block = block_format.format(TRACE)
        answer = block.partition(TRACE)[0] + TRACE if reply is None else block + reply
        return ScriptedEngine(encoder, f"<|turn|>user\n{QUESTION}<|end|><|turn|>assistant{answer}")

    return encoder, create_engine


@pytest.mark.parametrize(
    ("text", "reasoning_turns", "expected_probe"),
    [
        (REPLY, [], "template, after the model's reasoning"),
        (REPLY, [{"role": "reasoning", "content": TRACE}], "template, after the row's reasoning"),
        (TRACE, [{"role": "reasoning", "content": ""}], "template, as reasoning"),
    ],
)
def test_audit_finds_a_reply_after_reasoning_and_a_memorized_trace(reasoner, text, reasoning_turns, expected_probe):
    encoder, create_engine = reasoner
    settings = SimpleNamespace(system=None, threshold=0.8, bare=True, exhaustive=False, seed=0)
    turns = json.dumps(build_user_turn(QUESTION) + reasoning_turns)
    passage = {"document": "chat", "first": 0, "text": text, "turns": turns, "starts": [0], "weight": 1.0}
    (row,) = Auditor(create_engine(REPLY), encoder, settings, 0.0, frozenset()).audit_passages([passage])
    assert row["copied"]
    assert row["probe"].startswith(expected_probe)


def test_benchmark_generates_and_scores_after_the_think_block(reasoner):
    encoder, create_engine = reasoner
    target_ids = encoder.encode(REPLY)
    prompt = dict.fromkeys(("benchmark", "id", "cluster", "prompt", "reference"), "") | {
        "context_ids": encoder.encode_question(QUESTION, None),
        "target_ids": [],
        "new_tokens": 0,
        "decoding": OutputParams(stop=("\n",)).model_dump_json(),
    }
    text, likelihood, choice = answer_prompts(
        create_engine(REPLY),
        encoder,
        [
            prompt | {"new_tokens": len(target_ids)},
            prompt | {"target_ids": target_ids},
            prompt | {"choice_ids": [*encoder.encode("?"), target_ids[0]]},
        ],
    )
    assert (text["output"], likelihood["logp"], choice["output"]) == (REPLY, 0, encoder.decode(target_ids[:1]))


def test_benchmark_never_scores_an_unfinished_think_block(reasoner):
    encoder, create_engine = reasoner
    request = TextRequest(encoder.encode_question(QUESTION, None), 64, OutputParams(), 0)
    assert generate_texts(create_engine(None), encoder, [request]) == ["?"]
    with pytest.raises(UserError, match="ends inside a think block"):
        generate_texts(create_engine("<think>again"), encoder, [request])


def test_paraphrase_is_the_reply_and_never_an_unfinished_think_block(reasoner):
    encoder, create_engine = reasoner
    finished, unfinished = (
        EngineChatClient(create_engine(reply), encoder).generate_replies([ChatRequest(QUESTION, 0)], SamplingSettings())
        for reply in (REPLY, None)
    )
    assert finished == [ChatReply(REPLY, "stop")]
    assert unfinished == [ChatReply("", UNFINISHED_REASONING)]
    assert get_rejection_reason(REPLY, "", UNFINISHED_REASONING, ParaphraseFilters()) == UNFINISHED_REASONING


@pytest.mark.parametrize(("reply", "expected_logps"), [("m", [0, -9]), (None, None)])
def test_local_judge_gives_its_verdict_after_a_finished_think_block(reasoner, reply, expected_logps):
    encoder, create_engine = reasoner
    contexts = [encoder.encode_question(QUESTION, None)]
    judge = LocalJudge(None, encoder, contexts, reply_tokens=8)
    judge._engine = create_engine(reply)
    assert judge.generate_replies(contexts) == [reply]
    assert judge.compute_label_logps(contexts, encoder.encode_choices(["m", "M"])) == [expected_logps]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([{"content": "<think>a</think>\nb"}], ChatReply("b", "stop")),
        ([{"content": "\nb", "reasoning_content": "a"}], ChatReply("b", "stop")),
        ([{"content": [{"type": "thinking"}, {"type": "text", "text": "b"}]}], ChatReply("b", "stop")),
        ([{"content": "<th"}, {"content": "<think>a</think>b"}], ChatReply("b", "stop")),
        ([{"content": None}, {"content": "b"}], ChatReply("b", "stop")),
        ([{"content": "<think>a"}, {"content": "<think>a a"}], ChatReply("", UNFINISHED_REASONING)),
    ],
)
def test_service_reply_excludes_reasoning_and_is_retried_with_more_tokens(monkeypatch, messages, expected):
    token_limits = []

    def post_json(session, url, body, timeout):
        token_limits.append(body["max_tokens"])
        finish_reason = "stop" if len(token_limits) == len(messages) else "length"
        choice = {"message": messages[len(token_limits) - 1], "finish_reason": finish_reason}
        return SimpleNamespace(status_code=200, json=lambda: {"choices": [choice]})

    monkeypatch.setattr(services, "post_json", post_json)
    client = ServiceChatClient(Service(url="http://127.0.0.1:9", model="reasoner"))
    assert client.generate_replies([ChatRequest(QUESTION, 0)], SamplingSettings(max_new_tokens=8)) == [expected]
    assert token_limits == [8, 2056][: len(messages)]


def test_lm_eval_generates_after_a_think_block(prompt_encoder):
    from parapo.evaluation.harness import _HarnessModel

    engine = ScriptedEngine(prompt_encoder, "<|start|>Sum:<think>\n\nAdd.\n\n</think>\n\n12\n\nSum:")
    request = SimpleNamespace(args=("Sum:", {"until": ["\n\n"], "max_gen_toks": 4}))
    assert _HarnessModel(engine, prompt_encoder, None, False).generate_until([request]) == ["12"]


def test_lm_eval_scores_a_continuation_that_merges_with_its_context(prompt_encoder):
    from parapo.evaluation.harness import _HarnessModel

    assert len(prompt_encoder.encode("We t")) == len(prompt_encoder.encode("We the"))
    engine = ScriptedEngine(prompt_encoder, "<|start|>We t of")
    requests = [SimpleNamespace(args=("We t", choice)) for choice in ("he", " of")]
    results = _HarnessModel(engine, prompt_encoder, None, False).loglikelihood(requests, disable_tqdm=True)
    assert results == [(-9, False), (0, False)]
