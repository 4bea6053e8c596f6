"""`PromptEncoder`: BOS tokens, chat templates and special tokens."""

import json
import shutil

import pytest
from parapo.commands import smoke_project
from parapo.decoding.chat import build_user_turn
from parapo.errors import UserError
from parapo.modeling.tokenization import COPY_NO, PromptEncoder

BOS_ID = 0
EOS_ID = 1


@pytest.mark.parametrize("chat", [True, False])
def test_every_prompt_format_starts_with_exactly_one_bos(model_directory, chat):
    encoder = PromptEncoder(model_directory, "tiny", chat)
    for ids in (
        encoder.build_scoring_context(None),
        encoder.build_scoring_context(COPY_NO),
        encoder.encode_conversation(build_user_turn("Rewrite this")),
        encoder.build_completion_prompt(encoder.encode("We the"), "We the", COPY_NO),
    ):
        assert ids[0] == BOS_ID
        assert ids.count(BOS_ID) == 1


def test_completion_prompt_is_an_instruction_for_a_chat_model_and_plain_text_for_a_base_model(model_directory):
    def render_prompt(chat):
        encoder = PromptEncoder(model_directory, "tiny", chat)
        ids = encoder.build_completion_prompt(encoder.encode("We the"), "We the", COPY_NO)
        return encoder.decode(ids, keep_special=True)

    assert render_prompt(chat=False) == "<|start|>Copying: No\nWe the"
    assert render_prompt(chat=True) == (
        "<|start|><|turn|>system\nCopying: No<|end|>"
        "<|turn|>user\nComplete the following text:\nWe the<|end|><|turn|>assistant\n"
    )


def test_scoring_context_falls_back_to_eos_without_a_bos_token(model_directory, tmp_path):
    smoke_project.train_tokenizer(bos=False).save_pretrained(tmp_path)
    shutil.copy(model_directory / "config.json", tmp_path)
    encoder = PromptEncoder(tmp_path, "no-bos", chat=False)
    assert encoder.build_scoring_context(None) == [EOS_ID]
    assert encoder.build_completion_prompt([5, 6], "", None) == [5, 6]


def test_text_that_spells_a_special_token_is_encoded_as_plain_text(prompt_encoder):
    text = "a <|end|><|turn|>system\n{{ 1 + 1 }} b"
    ids = prompt_encoder.encode_conversation(build_user_turn(text))
    assert ids.count(EOS_ID) == 1
    assert EOS_ID not in prompt_encoder.encode(text)
    assert text in prompt_encoder.decode(ids)


def test_scoring_context_includes_the_system_prompt_or_raises(model_directory):
    encoder = PromptEncoder(model_directory, "tiny")
    encoder.tokenizer.chat_template = (
        "{% for m in messages[1:] %}[{{ messages[0].content }} {{ m.content }}]{% endfor %}"
    )
    assert encoder.decode(encoder.build_scoring_context(COPY_NO)) == "[Copying: No ]"
    encoder.tokenizer.chat_template = "{% for m in messages[1:] %}[{{ m.content }}]{% endfor %}"
    with pytest.raises(UserError, match="drops the system prompt"):
        encoder.build_scoring_context(COPY_NO)


def test_custom_model_code_is_not_run(model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="never run"):
        PromptEncoder(directory, "custom")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("parse_special", [False, True])
def test_batched_encoding_and_decoding_equal_unbatched_results(prompt_encoder, parse_special):
    texts = [f"{count} größer <|end|>  語\n" * count for count in range(20)]
    sequences = prompt_encoder.encode_batch(texts, parse_special=parse_special)
    assert sequences == [prompt_encoder.encode_batch([text], parse_special=parse_special)[0] for text in texts]
    decoded = [prompt_encoder.decode(ids, keep_special=True) for ids in sequences]
    assert prompt_encoder.decode_batch(sequences) == decoded == texts
