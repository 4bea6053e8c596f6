"""The transformers engine, compared with unbatched, uncached decoding by an unmodified model."""

import copy
import json
import math
import shutil
from collections import Counter

import pytest
import torch
import transformers
from parapo.artifacts.task import Runtime
from parapo.config.generation import GenerationParams
from parapo.config.settings import EngineSettings
from parapo.decoding import cache, cuda_graphs, transformers_engine
from parapo.decoding.engine import Request
from parapo.decoding.factory import create_engine
from parapo.decoding.prefill import group_by_prefix
from parapo.decoding.sampling import sample_nucleus
from parapo.decoding.transformers_engine import TransformersEngine
from parapo.errors import UserError
from parapo.modeling import attention, loading
from parapo.modeling.tokenization import PromptEncoder

SIZES = {"vocab_size": 100, "hidden_size": 32, "num_attention_heads": 2, "initializer_range": 0.3}
LAYERS = {"num_hidden_layers": 2, "intermediate_size": 64, "num_key_value_heads": 1}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(n_layer=2, **SIZES),
    "neo": lambda: transformers.GPTNeoConfig(
        num_layers=2, attention_types=[[["global", "local"], 1]], window_size=8, **SIZES
    ),
    "llama": lambda: transformers.LlamaConfig(**SIZES, **LAYERS),
    "sliding": lambda: transformers.MistralConfig(sliding_window=8, **SIZES, **LAYERS),
}
PROMPTS = [list(range(5, 8)), list(range(10, 30)), [9], list(range(40, 52))]
GREEDY = GenerationParams(eos="ignore")


@pytest.fixture(scope="module", params=CONFIGS)
def reference_model(request):
    """A random model that no engine has modified."""
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[request.param]()).eval()


@pytest.fixture(scope="module")
def model(reference_model, tmp_path_factory):
    """The weights of `reference_model`, loaded by `load_model`."""
    directory = tmp_path_factory.mktemp("model")
    reference_model.save_pretrained(directory)
    return loading.load_model(directory, torch.float32, move_to_device=False)


@torch.no_grad()
def decode_greedily(model, prompt_ids, token_count):
    """Return `token_count` argmax tokens, with no cache or batch."""
    ids = list(prompt_ids)
    for _ in range(token_count):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    return ids[-token_count:]


@torch.no_grad()
def compute_reference_logp(model, context, target):
    """Return the summed log-prob of `target` after `context`, from one unbatched forward pass."""
    logps = model(torch.tensor([context + target])).logits[0].log_softmax(-1)
    return sum(logps[index - 1, token_id].item() for index, token_id in enumerate(target, len(context)))


def generate_ids(engine, requests, params=GREEDY):
    return [completion.ids for completion in engine.generate(requests, params)]


def decode_requests_greedily(model, requests):
    return [decode_greedily(model, request.ids, request.max_new_tokens) for request in requests]


@pytest.mark.parametrize("batch_tokens", [1, 4096])
def test_batched_cached_decoding_equals_an_uncached_loop(reference_model, model, batch_tokens):
    requests = [Request(ids, count) for ids, count in zip(PROMPTS, (32, 3, 17, 9), strict=True)]
    actual = generate_ids(TransformersEngine(model, [0], batch_tokens), requests)
    assert actual == decode_requests_greedily(reference_model, requests)


def test_batched_scores_equal_unbatched_scores(reference_model, model):
    sequences = [(ids, [3, 4, 5][: index + 1]) for index, ids in enumerate(PROMPTS)]
    expected = [compute_reference_logp(reference_model, *sequence) for sequence in sequences]
    assert TransformersEngine(model, [0], 4096).score_targets(sequences) == pytest.approx(expected, abs=1e-4)


def test_packed_bfloat16_layers_match_unpacked_scores(model):
    unpacked, packed = (copy.deepcopy(model).bfloat16() for _ in range(2))
    sequences = [(ids, [3, 4, 5]) for ids in PROMPTS]
    expected = [compute_reference_logp(unpacked, *sequence) for sequence in sequences]
    assert TransformersEngine(packed, [0], 1).score_targets(sequences) == pytest.approx(expected, rel=0.02)


def test_every_target_token_is_scored():
    model = transformers.LlamaForCausalLM(CONFIGS["llama"]())
    model.lm_head.weight.data.zero_()
    scores = TransformersEngine(model, [0], 4096).score_targets([([0], [1, 2, 3, 4, 5])])
    assert scores == pytest.approx([-5 * math.log(100)])


def test_eos_modes_ignore_stop_at_or_suppress_the_stop_token(reference_model, model):
    greedy_ids = decode_greedily(reference_model, PROMPTS[0], 12)
    stop_id = greedy_ids[4]
    engine = TransformersEngine(model, [stop_id], 4096)
    ignored, stopped, suppressed = (
        engine.generate([Request(PROMPTS[0], 12)], GenerationParams(eos=eos))[0]
        for eos in ("ignore", "stop", "suppress")
    )
    assert (ignored.ids, ignored.finish_reason) == (greedy_ids, "length")
    assert (stopped.ids, stopped.finish_reason) == (greedy_ids[: greedy_ids.index(stop_id)], "stop")
    assert len(suppressed.ids) == 12
    assert stop_id not in suppressed.ids


def test_a_sample_depends_on_its_seed_and_not_its_batch(model):
    engine = TransformersEngine(model, [7], 4096)
    params = GenerationParams(eos="stop", temperature=1.0, top_p=0.9)
    requests = [Request(ids, 20, seed) for seed in range(3) for ids in PROMPTS]
    batched = engine.generate(requests, params)
    assert batched == [engine.generate([request], params)[0] for request in requests]
    assert len({tuple(completion.ids) for completion in batched}) > len(PROMPTS)


@pytest.mark.parametrize(("logit_scale", "top_p"), [(6.0, 0.9), (1.0, 0.9), (1.0, 1.0)])
def test_sampling_matches_transformers_top_p_distribution(logit_scale, top_p):
    logits = logit_scale * torch.randn(1, 3000, generator=torch.Generator().manual_seed(0))
    expected = transformers.TopPLogitsWarper(top_p)(None, logits / 0.6).softmax(-1)[0]
    uniforms = (torch.arange(2000) + 0.5) / 2000
    counts = Counter(sample_nucleus(logits.expand(2000, -1), 0.6, top_p, uniforms).tolist())
    frequencies = torch.tensor([counts[token_id] / 2000 for token_id in range(3000)])
    assert (frequencies - expected).abs().max() < 1.5 / 2000
    assert not frequencies[expected == 0].any()


def test_repetition_penalty_matches_transformers(reference_model, model):
    requests = [Request(ids, 12) for ids in PROMPTS]
    params = GenerationParams(eos="ignore", repetition_penalty=1.5)
    actual = generate_ids(TransformersEngine(model, [0], 4096), requests, params)
    options = {"max_new_tokens": 12, "do_sample": False, "repetition_penalty": 1.5, "eos_token_id": 100}
    expected = [reference_model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in PROMPTS]
    assert actual == expected != decode_requests_greedily(reference_model, requests)


def test_batched_next_token_logps_equal_unbatched_logps(reference_model, model):
    actual = TransformersEngine(model, [0], 4096).compute_next_logps(PROMPTS, [3, 8])
    for ids, logps in zip(PROMPTS, actual, strict=True):
        expected = [compute_reference_logp(reference_model, ids, [token_id]) for token_id in (3, 8)]
        assert logps == pytest.approx(expected, abs=1e-4)


def test_should_stop_ends_only_its_request_at_the_next_check(reference_model, model):
    requests = [Request(PROMPTS[0], 30, should_stop=lambda ids: len(ids) >= 6), Request(PROMPTS[1], 30)]
    expected = [decode_greedily(reference_model, PROMPTS[0], 8), decode_greedily(reference_model, PROMPTS[1], 30)]
    assert generate_ids(TransformersEngine(model, [0], 4096), requests) == expected


def test_banned_ngrams_never_appear(reference_model, model):
    greedy_ids = decode_greedily(reference_model, PROMPTS[0], 20)
    request = Request(PROMPTS[0], 20, ngram_source_ids=greedy_ids)
    params = GenerationParams(eos="ignore", ban_ngrams=3)
    (output_ids,) = generate_ids(TransformersEngine(model, [0], 4096), [request], params)
    banned, generated = ({tuple(ids[start : start + 3]) for start in range(18)} for ids in (greedy_ids, output_ids))
    assert output_ids[:2] == greedy_ids[:2]
    assert banned.isdisjoint(generated)


def test_a_generation_config_cannot_change_greedy_output(model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    generation_config = {"do_sample": True, "temperature": 0.7, "repetition_penalty": 5.0}
    (directory / "generation_config.json").write_text(json.dumps(generation_config))
    encoder = PromptEncoder(directory, "tiny")
    engine = create_engine(encoder, EngineSettings(precision="float32"), Runtime(), max_length=64)
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    assert generate_ids(engine, [Request(PROMPTS[1], 32)]) == [decode_greedily(reference_model, PROMPTS[1], 32)]


def test_nan_weights_raise_an_error():
    model = transformers.LlamaForCausalLM(CONFIGS["llama"]())
    model.lm_head.weight.data.fill_(math.nan)
    with pytest.raises(UserError, match="not finite"):
        TransformersEngine(model, [0], 4096).generate([Request([1], 2)], GREEDY)


@pytest.mark.parametrize("batch_tokens", [500, 24_576])
def test_prefix_sharing_groups_prompts_and_preserves_results(reference_model, model, batch_tokens):
    short_prefix = [(7 * index) % 90 for index in range(70)]
    long_prefix = [(11 * index) % 90 for index in range(150)]
    prompts = [short_prefix + ids for ids in PROMPTS] + [long_prefix, [*long_prefix, 4], [3, 4]]
    assert group_by_prefix(prompts) == [(0, [6]), (70, [0, 2, 1, 3]), (149, [4, 5])]
    engine = TransformersEngine(model, [0], batch_tokens)
    requests = [Request(ids, 3 + index) for index, ids in enumerate(prompts)]
    assert generate_ids(engine, requests) == decode_requests_greedily(reference_model, requests)
    expected = [pytest.approx([compute_reference_logp(reference_model, ids, [3])], abs=1e-4) for ids in prompts]
    assert engine.compute_next_logps(prompts, [3]) == expected


@torch.no_grad()
def test_token_statistics_match_their_definitions(reference_model, model):
    context = PROMPTS[1]
    target = [*decode_greedily(reference_model, context, 3), 5, 6]
    (actual,) = TransformersEngine(model, [0], 4096).compute_token_statistics([(context, target)])
    logps = reference_model(torch.tensor([context + target])).logits[0, len(context) - 1 : -1].double().log_softmax(-1)
    target_logps = logps[range(5), target]
    mean = (logps.exp() * logps).sum(-1)
    deviation = ((logps.exp() * logps**2).sum(-1) - mean**2).sqrt()
    expected = torch.stack([target_logps, logps.argmax(-1) == torch.tensor(target), (target_logps - mean) / deviation])
    torch.testing.assert_close(torch.tensor(actual), expected, atol=1e-4, rtol=1e-4)


def test_a_long_prompt_and_a_long_output_are_not_batched_beyond_the_context():
    config = CONFIGS["neo"]()
    config.max_position_embeddings = 24
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    requests = [Request(PROMPTS[1], 4), Request(PROMPTS[0], 20)]
    expected = decode_requests_greedily(model, requests)
    assert generate_ids(TransformersEngine(model, [0], 4096), requests) == expected


def test_batched_sampling_equals_unbatched_sampling_for_any_nucleus_size():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(400, 3000, generator=generator) * torch.tensor([6, 0.1, 1, 3]).repeat(100)[:, None]
    uniforms = torch.rand(400, generator=generator)
    expected = [
        sample_nucleus(row[None], 0.6, 0.9, uniform[None]).item() for row, uniform in zip(logits, uniforms, strict=True)
    ]
    assert sample_nucleus(logits, 0.6, 0.9, uniforms).tolist() == expected


@pytest.mark.parametrize("config_class", [transformers.LlamaConfig, transformers.Qwen2Config, transformers.Qwen3Config])
def test_fused_norms_preserve_gradients(config_class):
    torch.manual_seed(0)
    reference_model = transformers.AutoModelForCausalLM.from_config(config_class(**SIZES, **LAYERS))
    for weight in reference_model.parameters():
        if weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
    fused_model = copy.deepcopy(reference_model)
    attention.fuse_norms(fused_model)
    assert type(fused_model.model.norm) is not type(reference_model.model.norm)
    ids = torch.tensor(PROMPTS[1:2])
    gradients = []
    for model in (fused_model, reference_model):
        model(ids, labels=ids).loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("free_bytes", "expected"), [(3 * 2**19, 2048), (3 * 2**19 - 1, 1792), (1_500_000, 1792), (0, 8)]
)
def test_cache_capacity_is_a_third_of_free_memory_rounded_down(monkeypatch, free_bytes, expected):
    monkeypatch.setattr(cache, "get_gpu_memory", lambda _: (free_bytes, 2**30))
    # A token has a key and a value of 16 float32 numbers in each of two layers.
    assert cache.estimate_cache_capacity(transformers.LlamaForCausalLM(CONFIGS["llama"]())) == expected


@pytest.mark.parametrize("config_class", [transformers.LlamaConfig, transformers.Qwen2Config])
def test_fixed_shape_steps_equal_an_uncached_loop(monkeypatch, config_class):
    graphs = []
    monkeypatch.setattr(cuda_graphs, "capture_graph", lambda function: graphs.append(function) or function)
    monkeypatch.setattr(transformers_engine, "can_use_cuda_graphs", lambda _: True)
    monkeypatch.setattr(transformers_engine, "_MIN_GRAPH_DROPPED_ROWS", 1)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_class(**SIZES, **LAYERS)).eval()
    requests = [Request(ids, count) for ids, count in zip(PROMPTS, (70, 3, 60, 9), strict=True)]
    expected = decode_requests_greedily(model, requests)
    assert generate_ids(TransformersEngine(model, [0], 4096), requests) == expected
    # One initial graph, one after each of two row drops, and one for a longer cache.
    assert len(graphs) == 4
