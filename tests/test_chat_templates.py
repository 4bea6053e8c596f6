"""Chat templates: think blocks, turn order, dates, and the tokens of a reply in its context."""

import json
from importlib.metadata import distribution
from types import SimpleNamespace

import pytest
from parapo.auditing.prompts import Probe
from parapo.auditing.runs import Run
from parapo.decoding.chat import build_user_turn
from parapo.modeling.think_blocks import strip_think_block
from parapo.modeling.tokenization import COPY_NO, PromptEncoder
from parapo.pairs.mixture import build_paraphrase_rows
from parapo.passages import Passage

TEMPLATE_PATHS = {path.stem: path for path in distribution("trl").locate_file("trl/chat_templates").glob("*.jinja")}
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Name a river."}
ASSISTANT = {"role": "assistant", "content": "The Volga."}
TOOL = {"role": "tool", "content": "Length 3531 km"}
TRACE = {"role": "reasoning", "content": "It must be long."}


@pytest.fixture
def load_encoder(prompt_encoder, monkeypatch):
    """A function that returns a new encoder with the named TRL template, without reading the model's files again."""
    from transformers import AutoConfig, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(prompt_encoder.directory)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    monkeypatch.setattr(AutoConfig, "from_pretrained", lambda *_, **__: prompt_encoder.config)

    def load_template(name):
        tokenizer.chat_template = TEMPLATE_PATHS[name].read_text(encoding="utf-8")
        return PromptEncoder(prompt_encoder.directory, name)

    return load_template


def render_prompt(encoder, messages):
    return encoder.decode(encoder.encode_conversation(messages), keep_special=True)


def test_every_trl_template_keeps_every_turn_and_ends_where_the_reply_starts(load_encoder):
    assert len(TEMPLATE_PATHS) > 100
    for name in TEMPLATE_PATHS:
        encoder = load_encoder(name)
        template = encoder.template
        for turns in ([SYSTEM], [ASSISTANT], [SYSTEM, TOOL], [USER, TOOL, ASSISTANT, SYSTEM], [SYSTEM, USER, TRACE]):
            prompt = template.render_reply_prompt(turns)
            assert all(turn["content"] in prompt for turn in turns), (name, turns)
        reply_start = template.render_reply_prompt([USER]).partition(USER["content"])[2]
        trace_prompt = template.render_reply_prompt([USER, TRACE | {"content": ""}])
        assert encoder.find_open_block(encoder.encode(reply_start)) is None, name
        assert template.render_reply_prompt([USER, TRACE]).startswith(trace_prompt + TRACE["content"]), name
        for opening, closing in encoder.think_markers:
            assert opening not in reply_start or closing in reply_start, name


@pytest.mark.parametrize(
    ("name", "reply_start", "trace_start"),
    [
        ("qwen3", "assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n"),
        ("qwen3_thinking_2507", "assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n"),
        ("deepseek_r1_distill", "><think>\n\n</think>\n\n", "><think>\n"),
        ("gptoss", "assistant<|channel|>final<|message|>", "assistant<|channel|>analysis<|message|>"),
        ("gemma4_v10", "model\n<|channel>thought\n<channel|>", "model\n<|channel>thought\n"),
        ("mistral_large_4", "[/INST]", "[/INST][THINK]"),
    ],
)
def test_reply_starts_after_the_think_block_and_a_trace_inside_it(load_encoder, name, reply_start, trace_start):
    encoder = load_encoder(name)
    assert render_prompt(encoder, [USER]).endswith(reply_start)
    assert render_prompt(encoder, [USER, TRACE | {"content": ""}]).endswith(trace_start)


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "gemma3", "mistral_7b_v0_3", "phi3", "smollm2"])
def test_template_without_a_think_block_is_applied_unchanged(load_encoder, name):
    encoder = load_encoder(name)
    turns = [SYSTEM, USER, ASSISTANT, USER]
    expected = encoder.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert render_prompt(encoder, turns) == expected


def test_refused_system_prompt_starts_the_user_turn(load_encoder):
    encoder = load_encoder("gemma")
    assert "user\nBe brief.\n\nName a river.<end_of_turn>" in render_prompt(encoder, [SYSTEM, USER])
    assert f"user\n{COPY_NO}<end_of_turn>" in encoder.decode(encoder.build_scoring_context(COPY_NO))


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "26 Jul 2024"), ("gptoss", "2024-07-26")])
def test_template_date_is_fixed(load_encoder, name, date):
    assert date in render_prompt(load_encoder(name), [USER])


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (" No block", " No block"),
        ("\n<think>a</think>\n\nb", "b"),
        ("a</think> b", "b"),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b", "b"),
        ("Write <think>a</think> first", "Write <think>a</think> first"),
        ("<think>a", None),
    ],
)
def test_think_block_is_stripped_from_an_output(output, expected):
    assert strip_think_block(output) == expected


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize(
    ("header", "separator"), [("<|turn|>assistant\n", ""), ("<|turn|>", ""), ("<|turn|>", " "), ("\nBOT:", " ")]
)
def test_reply_has_the_tokens_of_the_whole_conversation(prompt_encoder, tmp_path, scheme, header, separator):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    reply = "Rivers carry silt"
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme=scheme), pre_tokenizers.Split("\n", "isolated")]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    trainer = trainers.BpeTrainer(special_tokens=["<|end|>", "<|turn|>"], show_progress=False)
    backend.train_from_iterator([reply, f"assistant\n{reply} a BOT:"], trainer)
    template = (
        "{% for m in messages %}{{ m.content + '<|end|>' if m.role == 'user' else HEADER + SEPARATOR + m.content }}"
        "{% endfor %}{{ HEADER if add_generation_prompt }}"
    )
    template = template.replace("HEADER", repr(header)).replace("SEPARATOR", repr(separator))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    prompt_encoder.config.save_pretrained(tmp_path)
    encoder = PromptEncoder(tmp_path, "metaspace")
    turns = build_user_turn("silt")
    expected = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": reply}])["input_ids"]

    assert encoder.encode_conversation(turns) + encoder.encode_reply(reply) == [*expected, tokenizer.eos_token_id]
    context_ids, target_ids = Probe(
        json.dumps(turns), "", Passage(reply), Run(0, 1), encoder, True, None
    ).encode_window(0)
    assert context_ids + target_ids == expected
    pair = {"id": "0", "chosen": reply, "rejected": reply, "rejected_ids": [], "turns": json.dumps(turns)}
    (row,) = build_paraphrase_rows([pair], encoder, SimpleNamespace(system_prompts=False), "")
    assert row["context_ids"] + row["chosen_ids"] == row["context_ids"] + row["rejected_ids"] == expected
