"""Generation, scoring and training log-probs of each architecture, compared with plain transformers on one row."""

import copy
from types import SimpleNamespace

import pytest
import torch
from parapo.config.generation import GenerationParams
from parapo.decoding import prefill
from parapo.decoding.defences import FusedEngine, MemFreeEngine
from parapo.decoding.engine import Request
from parapo.decoding.sampling import NgramBan
from parapo.decoding.transformers_engine import TransformersEngine
from parapo.errors import UserError
from parapo.fusion import FusedModel
from parapo.modeling.architectures import FAST_MODEL_TYPES, has_fast_path
from parapo.training import logprobs
from test_defences import decode_fused
from test_engine import GREEDY, generate_ids
from tiny_models import VOCAB_SIZE, build_model

OTHER_MODEL_TYPES = (
    "mamba",
    "falcon_mamba",
    "mamba2",
    "jamba",
    "bamba",
    "lfm2",
    "recurrent_gemma",
    "rwkv",
    "falcon",
    "mpt",
    "llama4_text",
)
# The second prompt's output crosses the length 16, at which the frequencies change, and two prompts start beyond it.
# Those two share a prefix.
PROMPTS = [[9], list(range(40, 53)), list(range(10, 32)), list(range(60, 73)), [*range(10, 20), *range(75, 83)]]
TOKEN_COUNTS = [4, 7, 3, 2, 3]
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
ROPE_VARIANTS = {
    "phi3-longrope": {"original_max_position_embeddings": 16, "rope_parameters": LONGROPE},
    "llama-dynamic": {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}},
}


def build_variant(name, seed=0):
    return build_model(name.partition("-")[0], seed, **copy.deepcopy(ROPE_VARIANTS.get(name, {})))


@torch.no_grad()
def run_plain_transformers(model, prompt, token_count):
    """Return `generate`'s greedy ids and log-probs [tokens, vocab], and the ids' log-probs in one forward pass."""
    if any(getattr(layer, "rope_type", None) == "dynamic" for layer in model.modules()):
        # Dynamic RoPE keeps the frequencies of an earlier call.
        model = copy.deepcopy(model)
    options = {"max_new_tokens": token_count, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(torch.tensor([prompt]), attention_mask=torch.ones(1, len(prompt), dtype=int), **options)
    ids = output.sequences[0, len(prompt) :]
    logps = model(output.sequences, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return SimpleNamespace(
        ids=ids.tolist(), step_logps=torch.cat(output.logits).log_softmax(-1), logps=logps[range(token_count), ids]
    )


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual).float(), expected, atol=3e-4, rtol=1e-4)


def check_engine(model, expected, indices):
    """Compare the engine's results for the prompts at `indices`, in one call each, with `expected`."""
    engine = TransformersEngine(model, [], 4096)
    step_logps = {index: [] for index in indices}

    def build_request(index):
        def record_logits(logits, token_id):
            step_logps[index].append(logits.log_softmax(-1))
            return token_id

        return Request(PROMPTS[index], TOKEN_COUNTS[index], select_token=record_logits)

    assert generate_ids(engine, list(map(build_request, indices))) == [expected[index].ids for index in indices]
    scores = engine.score_targets([(PROMPTS[index], expected[index].ids) for index in indices])
    next_logps = engine.compute_next_logps([PROMPTS[index] for index in indices], list(range(VOCAB_SIZE)))
    for index, score, logps in zip(indices, scores, next_logps, strict=True):
        assert_close(torch.stack(step_logps[index]), expected[index].step_logps)
        assert_close(score, expected[index].logps.sum())
        assert_close(logps, expected[index].step_logps[0, :VOCAB_SIZE])
    if len(indices) == 1 and has_fast_path(model):
        target, logps = expected[index].ids, expected[index].logps
        scores = engine.score_alternatives(PROMPTS[index], [target[:2], target])
        assert_close(scores, torch.stack([logps[:2].sum(), logps.sum()]))


@torch.no_grad()
def check_training_logps(model, expected):
    """Compare the policy's and the reference's log-probs of one padded batch with `expected`."""
    rows = [{"context_ids": prompt, "chosen_ids": row.ids} for prompt, row in zip(PROMPTS, expected, strict=True)]
    batch = logprobs.collate_rows(rows, ["chosen"])
    reference_logps = logprobs.compute_reference_token_logps(model, batch)
    logprobs.enable_scoring(model)
    for logps in (reference_logps, logprobs.compute_token_logps(model, batch)):
        assert_close(logps[logprobs.get_token_mask(batch)], torch.cat([row.logps for row in expected]))


@pytest.mark.parametrize("name", [*FAST_MODEL_TYPES, *OTHER_MODEL_TYPES, *ROPE_VARIANTS])
def test_results_equal_plain_transformers_alone_and_in_a_mixed_batch(name, monkeypatch):
    monkeypatch.setattr(prefill, "_MIN_PREFIX_LENGTH", 8)
    monkeypatch.setattr(prefill, "_MIN_SAVED_TOKENS", 8)
    model = build_variant(name)
    assert has_fast_path(model) == (name in FAST_MODEL_TYPES)
    expected = [run_plain_transformers(model, *request) for request in zip(PROMPTS, TOKEN_COUNTS, strict=True)]
    # The weights are decisive: a change of one earlier token exceeds the tolerance by far.
    changed = run_plain_transformers(model, [*PROMPTS[1][:-3], 5, *PROMPTS[1][-2:]], 1)
    assert (changed.step_logps[0] - expected[1].step_logps[0]).abs().max() > 0.01
    check_training_logps(copy.deepcopy(model), expected)
    check_engine(model, expected, range(len(PROMPTS)))
    check_engine(model, expected, [4])


@pytest.mark.parametrize("name", ["mamba", "phi3-longrope"])
def test_training_gradients_and_kl_without_a_fast_path(name):
    model, plain_model, reference_model = build_variant(name), build_variant(name), build_variant(name, 1)
    logprobs.enable_scoring(model, whole_batches=True)
    batch = logprobs.collate_rows([{"context_ids": ids[:1], "chosen_ids": ids[1:]} for ids in PROMPTS[1:3]], ["chosen"])
    kl = logprobs.compute_reference_kl(model, reference_model.requires_grad_(False), batch)
    (logprobs.compute_sequence_logps(model, batch) + kl).sum().backward()
    for ids in torch.tensor(PROMPTS[1]), torch.tensor(PROMPTS[2]):
        logps, reference_logps = (
            each(ids[None]).logits[0, :-1].log_softmax(-1) for each in (plain_model, reference_model)
        )
        plain_kl = (reference_logps.exp() * (reference_logps - logps)).sum(-1).mean()
        (logps.gather(-1, ids[1:, None]).sum() + plain_kl).backward()
    for weight, plain_weight in zip(model.parameters(), plain_model.parameters(), strict=True):
        assert_close(weight.grad, plain_weight.grad)


def test_decoding_options_work_without_a_fast_path():
    model = build_model("mamba")
    greedy_ids = run_plain_transformers(model, PROMPTS[1], 10).ids
    penalized_ids = model.generate(torch.tensor(PROMPTS[1:2]), max_new_tokens=10, repetition_penalty=9.0)[0, -10:]
    model.generation_config.update(num_beams=2, num_return_sequences=2, use_cache=False)
    engine = TransformersEngine(model, [greedy_ids[5]], 4096)
    request = Request(PROMPTS[1], 10, ngram_source_ids=greedy_ids)
    stopping_requests = [
        Request(PROMPTS[1], 10, should_stop=lambda _: True),
        Request(PROMPTS[1], 10, select_token=lambda *_: None),
    ]
    assert generate_ids(engine, [*stopping_requests, request]) == [greedy_ids[:4], [], greedy_ids]
    assert generate_ids(engine, [request], GenerationParams(eos="stop")) == [greedy_ids[:5]]
    params = GenerationParams(eos="ignore", repetition_penalty=9.0)
    assert generate_ids(engine, [request], params) == [penalized_ids.tolist()] != [greedy_ids]
    (banned_ids,) = generate_ids(engine, [request], GenerationParams(eos="ignore", ban_ngrams=3))
    assert banned_ids[:2] == greedy_ids[:2]
    assert banned_ids[2] != greedy_ids[2]
    assert generate_ids(MemFreeEngine(model, [], 4096, NgramBan([greedy_ids], 3)), [request]) == [banned_ids]
    params = GenerationParams(eos="ignore", temperature=1.0)
    requests = [Request(PROMPTS[1], 6, seed) for seed in range(2)]
    samples = generate_ids(engine, requests, params)
    assert samples == [generate_ids(engine, [request], params)[0] for request in requests]
    assert samples[0] != samples[1]


@pytest.mark.parametrize("names", [("mamba", "llama"), ("phi3-longrope", "jamba")], ids="+".join)
def test_fusion_without_a_fast_path_equals_an_uncached_loop(names):
    models = [build_variant(name, seed) for seed, name in enumerate(names)]
    expected = [decode_fused(models, prompt, 6)[0] for prompt in PROMPTS[1:4]]
    model = FusedModel(*models, [SimpleNamespace(get_vocab=lambda: {"a": 0})] * 2)
    assert model.generate(torch.tensor(PROMPTS[1:2]), max_new_tokens=6)[0, -6:].tolist() == expected[0]
    engine = FusedEngine(model, [], 4096)
    assert generate_ids(engine, [Request(prompt, 6) for prompt in PROMPTS[1:4]], GREEDY) == expected
    expected_score = decode_fused(models, PROMPTS[2], 6)[1]
    assert engine.score_targets([(PROMPTS[2], expected[1])]) == pytest.approx([expected_score], abs=2e-3)


def test_fusion_rejects_an_adapter_beside_model_weights(tmp_path):
    for name in ("config.json", "adapter_config.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="both a model and an adapter"):
        FusedModel.from_pretrained(tmp_path, tmp_path / "second")
