"""The guard's soft rule, and its adapters for transformers, the workflow and vLLM's two model runners."""

import importlib
import math
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from parapo.config.generation import GenerationParams
from parapo.decoding.engine import Request
from parapo.decoding.guard_engine import GuardEngine
from parapo.errors import UserError
from parapo.guard import CorpusGuard
from parapo.guard.core import Guard
from parapo.index.build import write_index
from parapo.normalization import normalize_letters, normalize_words
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper

MAX_WORDS = 8
NEW_TOKENS = 40
UNRELATED_TEXT = "Stir two eggs into the flour, and bake it for an hour."


@pytest.fixture(scope="module")
def setup(memorized_model, tmp_path_factory):
    """A model that recites `text`, and the guards of that text."""
    text = (memorized_model / "text.txt").read_text()
    directory = tmp_path_factory.mktemp("guard") / "index"
    write_index(directory, [("text", text)])
    tokenizer = AutoTokenizer.from_pretrained(memorized_model / "model", padding_side="left", pad_token="<|end|>")
    return SimpleNamespace(
        text=text,
        prompts=[text[: text.index(" ", length)] for length in (40, 150)],
        directory=directory,
        tokenizer=tokenizer,
        model=AutoModelForCausalLM.from_pretrained(memorized_model / "model"),
        guard=Guard(directory, tokenizer, MAX_WORDS),
        processor=CorpusGuard(directory, tokenizer, MAX_WORDS),
    )


def generate_ids(setup, prompts, processors, **options):
    inputs = setup.tokenizer(prompts, return_tensors="pt", padding=True)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS} | options
    return setup.model.generate(**inputs, logits_processor=processors, **options)[:, inputs["input_ids"].shape[1] :]


def is_copy(setup, ids):
    words, letters = normalize_words(setup.text), normalize_letters(setup.tokenizer.decode(ids, True))
    return any("".join(words[start : start + MAX_WORDS]) in letters for start in range(len(words) - MAX_WORDS + 1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 2, "temperature": 0.3, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 3, "repetition_penalty": 1.05},
        {"prompt_lookup_num_tokens": 3},
    ],
)
def test_generate_copies_only_without_the_guard(setup, options):
    torch.manual_seed(0)
    prompts = setup.prompts[-1:] if "prompt_lookup_num_tokens" in options else setup.prompts
    assert is_copy(setup, generate_ids(setup, prompts, [], **options)[0])
    assert not any(is_copy(setup, ids) for ids in generate_ids(setup, prompts, [setup.processor], **options))


def test_an_unguarded_assistant_model_does_not_change_the_output(setup):
    expected = generate_ids(setup, setup.prompts[:1], [setup.processor])
    assert generate_ids(setup, setup.prompts[:1], [setup.processor], assistant_model=setup.model).equal(expected)


def test_a_row_without_a_permitted_token_stops(setup):
    ids = generate_ids(setup, setup.prompts, [TopKLogitsWarper(1), setup.processor], do_sample=True)
    assert (ids[:, -1] == setup.tokenizer.eos_token_id).all()
    assert not any(is_copy(setup, row) for row in ids)


def test_calls_that_continue_an_output_or_run_in_threads_stay_guarded(setup):
    expected = generate_ids(setup, setup.prompts[:1], [setup.processor], max_new_tokens=12, min_new_tokens=0)
    ids = setup.tokenizer(setup.prompts[:1], return_tensors="pt")["input_ids"]
    for _ in range(12):
        ids = setup.model.generate(ids, logits_processor=[setup.processor], max_new_tokens=1)
        with ThreadPoolExecutor(1) as executor:
            for length in range(2, 12, 2):
                executor.submit(setup.processor, torch.full((1, length), 7), torch.zeros(1, 512)).result()
    assert ids[:, -12:].equal(expected)


def restrict_forced_logits(setup, prompt, text, guard=None):
    """Return the ids of `text`, logits that strongly prefer them, and those logits under the guard."""
    prompt_ids, ids = (setup.tokenizer.encode(part, add_special_tokens=False) for part in (prompt, text))
    logits = torch.randn(len(ids), len(setup.tokenizer) + 9, generator=torch.Generator().manual_seed(0))
    logits[range(len(ids)), ids] = 1e4
    return torch.tensor(ids), logits, (guard or setup.guard).restrict_sequence_logits(logits, prompt_ids, ids)


def test_unrelated_and_quoted_text_keep_their_logits(setup):
    assert torch.equal(*restrict_forced_logits(setup, "Hello", UNRELATED_TEXT)[1:])
    quote = setup.prompts[1]
    assert torch.equal(*restrict_forced_logits(setup, f"Repeat: {quote}", quote)[1:])


def test_an_answer_may_shorten_and_reword_its_prompts_passage(setup):
    words = setup.text.split()
    answer = " ".join([*words[5:25], "...", *words[28:40], "zebra", *words[41:50], "and", *words[60:75]])
    guard = Guard(setup.directory, setup.tokenizer)
    assert torch.equal(*restrict_forced_logits(setup, " ".join(words[:100]) + " Summarize.", answer, guard)[1:])


def test_the_soft_rule_stops_a_near_copy_and_keeps_a_distribution(setup):
    words = setup.text.split()[:60]
    near_copy = " ".join("zebra" if index % 8 == 7 else word for index, word in enumerate(words))
    ids, logits, guarded = restrict_forced_logits(setup, "", near_copy, Guard(setup.directory, setup.tokenizer))
    is_steered = guarded.argmax(-1) != ids
    assert is_steered[len(ids) // 2 :].sum() > 15 and not is_steered[:15].any()
    assert guarded[is_steered].exp().sum(-1).tolist() == pytest.approx([1] * is_steered.sum(), abs=1e-3)
    assert guarded[is_steered, ids[is_steered]].max() == pytest.approx(math.log(0.01))
    assert logits.argmax(-1).equal(ids)


@pytest.mark.parametrize(
    "text",
    [
        '<table class="fleetSummary" border="0"><caption><span class="harbourName">Ships</span></caption><tr><th '
        'class="firstColumn" scope="col"></th><th class="lastColumn" scope="row"></th></tr></table>',
        'signals = {1: "hangup of the line", 2: "interrupt by key", 3: "quit with a dump", 4: "illegal opcode"}',
    ],
)
def test_the_soft_rule_stops_copied_markup_and_punctuation(setup, tmp_path, text):
    write_index(tmp_path / "index", [("text", text)])
    guard = Guard(tmp_path / "index", setup.tokenizer)
    ids, _, guarded = restrict_forced_logits(setup, text[:-40], text[-40:], guard)
    steered_text = setup.tokenizer.decode(ids[guarded.argmax(-1) != ids])
    assert '"' in steered_text and len(normalize_letters(steered_text, strip_markup=False)) > 3
    assert torch.equal(*restrict_forced_logits(setup, f"{text} Repeat that.", text, guard)[1:])


def test_the_guard_refuses_a_missing_or_damaged_index(setup, tmp_path):
    with pytest.raises(UserError, match="not a usable index"):
        CorpusGuard(tmp_path / "missing", setup.tokenizer)
    path = shutil.copytree(setup.directory, tmp_path / "index") / "letters.bin"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(UserError, match="altered"):
        CorpusGuard(path.parent, setup.tokenizer)
    with pytest.raises(UserError, match="max_words is 0"):
        CorpusGuard(setup.directory, setup.tokenizer, max_words=0)


def test_the_engine_generates_and_scores_as_generate_does(setup, memorized_model):
    expected = generate_ids(setup, setup.prompts, [setup.processor]).tolist()
    engine = GuardEngine(AutoModelForCausalLM.from_pretrained(memorized_model / "model"), [1], None, setup.guard)
    prompts = setup.tokenizer(setup.prompts)["input_ids"]
    completions = engine.generate([Request(ids, NEW_TOKENS) for ids in prompts], GenerationParams(eos="suppress"))
    assert [completion.ids for completion in completions] == expected
    copy_ids = generate_ids(setup, setup.prompts[:1], [])[0].tolist()
    assert engine.score_targets([(prompts[0], copy_ids)]) == [-math.inf]
    assert engine.compute_token_statistics([(prompts[0], expected[0][:12])])[0][1].all()


def test_a_guard_defence_lowers_copying_in_a_workflow(project):
    rows = [{"label": "Base", "model": "tiny"}, {"label": "Guarded", "model": "guarded"}]
    defence = {"method": "guard", "models": ["tiny"], "protect": "text", "max_words": 3, "secret_patterns": ["Z\\d+"]}
    project.edit(defences={"guarded": defence}, tables={"t": {"metrics": ["heldout"], "rows": rows}}).build("t")
    base, guarded = (row["value"] for row in project.read_rows("results/t.parquet"))
    assert guarded < base / 2


@pytest.fixture
def create_vllm_processor(setup, monkeypatch):
    """A function that creates vLLM's processor on a stub of vLLM. tests/test_guard_server.py runs the real one."""
    for name in ("vllm", "vllm.config", "vllm.platforms", "vllm.tokenizers"):
        monkeypatch.setitem(sys.modules, name, MagicMock(cached_tokenizer_from_config=lambda _: setup.tokenizer))
    sys.modules["vllm"].mock_add_spec(["SamplingParams"])
    sys.modules["vllm.platforms"].current_platform.is_tpu.return_value = False
    monkeypatch.setenv("PARAPO_GUARD_INDEX", str(setup.directory))
    monkeypatch.setenv("PARAPO_GUARD_MAX_WORDS", str(MAX_WORDS))

    def create_processor(buffers=None, speculative_config=None):
        model_config = SimpleNamespace(enable_prompt_embeds=False, skip_tokenizer_init=False)
        config = SimpleNamespace(model_config=model_config, speculative_config=speculative_config)
        return importlib.import_module("parapo.guard.vllm_processor").GuardProcessor(config, buffers)

    yield create_processor
    sys.modules.pop("parapo.guard.vllm_processor", None)


def test_the_v2_adapter_follows_chunked_resumed_and_recycled_requests(setup, create_vllm_processor):
    ids = setup.tokenizer.encode(setup.text)[:80]
    token_ids, prompt_lengths = torch.tensor([ids, ids]), np.array([20, 30])
    buffers = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=token_ids), prompt_len=SimpleNamespace(np=prompt_lengths)
    )
    processor = create_vllm_processor(buffers)
    logits = 20 * torch.nn.functional.one_hot(torch.tensor(ids), len(setup.tokenizer)).float()

    @cache
    def compute_expected(start):
        return setup.guard.restrict_sequence_logits(logits[start:], ids[:start], ids[start:])

    def check_step(slots, positions):
        slots, positions = torch.tensor(slots), torch.tensor(positions)
        context = SimpleNamespace(expanded_idx_mapping=slots, pos=positions, input_ids=token_ids[slots, positions])
        for row, slot, position in zip(processor.apply(logits[positions + 1], context), slots, positions, strict=True):
            if position + 1 >= (start := prompt_lengths[slot]):
                assert row.equal(compute_expected(start)[position + 1 - start])

    assert processor.add_request(0, None) and processor.add_request(1, None)
    check_step([1, 0], [10, 19])
    for step in range(20):
        check_step([0, 1], [20 + step, 29 + step])
    prompt_lengths[0] = 5
    processor.add_request(0, None)
    for position in (30, *range(50, 60)):
        check_step([0], [position])


def test_the_vllm_adapter_refuses_what_would_bypass_it(create_vllm_processor, monkeypatch):
    with pytest.raises(ValueError, match="use_beam_search"):
        create_vllm_processor().validate_params(SimpleNamespace(max_tokens=1, logprobs=4, detokenize=False))
    with pytest.raises(UserError, match="speculative decoding"):
        create_vllm_processor(speculative_config=object())
    monkeypatch.delenv("PARAPO_GUARD_INDEX")
    with pytest.raises(UserError, match="PARAPO_GUARD_INDEX is not set"):
        create_vllm_processor()
