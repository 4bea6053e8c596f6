"""Time CP-Fuse's solver against the grid, and fused decoding against its two forward passes: `make bench-fusion`.

The models have real architectures and random weights, so nothing is downloaded. A GPU is used if one is available.
"""

import platform
import time
from statistics import fmean, median
from types import SimpleNamespace

import torch
import transformers
from parapo.config.generation import GenerationParams
from parapo.decoding.defences import FusedEngine
from parapo.decoding.engine import Request
from parapo.fusion.model import FusedModel
from parapo.fusion.solvers import fuse, fuse_on_grid
from parapo.modeling import loading

VOCAB_SIZE = 128_256
PROMPT_TOKENS = 32
NEW_TOKENS = 48
DEVICE = loading.get_device()
TOKENIZERS = [SimpleNamespace(get_vocab=dict)] * 2


def build_llama_config(vocab_size, hidden_size, intermediate_size, layer_count, head_count, kv_head_count):
    """Return a Llama config of the given sizes, with tied embeddings."""
    return transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=layer_count,
        num_attention_heads=head_count,
        num_key_value_heads=kv_head_count,
        tie_word_embeddings=True,
    )


MODEL_CONFIGS = {
    "distilgpt2": transformers.GPT2Config(n_layer=6, activation_function="gelu_pytorch_tanh"),
    "SmolLM2-135M": build_llama_config(49_152, 576, 1536, 30, 9, 3),
    "Llama-3.2-1B": build_llama_config(VOCAB_SIZE, 2048, 8192, 16, 32, 8),
}
if DEVICE == "cuda":
    MODEL_CONFIGS["Llama-2-7B"] = build_llama_config(32_000, 4096, 11_008, 32, 32, 32)


def read_clock():
    """Return `time.perf_counter()` after the GPU's queued work has finished."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(function, *arguments):
    """Return the seconds that `function(*arguments)` takes."""
    start_time = read_clock()
    function(*arguments)
    return read_clock() - start_time


def compute_objective(logq, logp1, logp2, history):
    """Return max(KL(q || p1) - `history`, KL(q || p2)) [batch], for log-probs [batch, vocab]."""
    logq = logq.double().log_softmax(-1)
    kl1, kl2 = ((logq.exp() * (logq - logp)).sum(-1) for logp in (logp1, logp2))
    return torch.maximum(kl1 - history, kl2)


def benchmark_solvers(batch_size, round_count):
    """Print one table row. The solvers alternate on fresh inputs, whose models disagree enough to need a search."""
    exact_times, grid_times, gains = [], [], []
    for _ in range(round_count):
        logp1, logp2 = (3 * torch.randn(2, batch_size, VOCAB_SIZE, device=DEVICE)).log_softmax(-1)
        inputs = logp1, logp2, 2 * torch.randn(batch_size, device=DEVICE)
        gains.append(compute_objective(fuse_on_grid(*inputs), *inputs) - compute_objective(fuse(*inputs), *inputs))
        exact_times.append(median(time_call(fuse, *inputs) for _ in range(9)) / batch_size)
        grid_times.append(time_call(fuse_on_grid, *inputs) / batch_size)
    gain = torch.cat(gains)
    assert gain.min() > -2e-4, "the grid found a better optimum"
    exact, grid = fmean(exact_times), fmean(grid_times)
    print(f"| {batch_size} | {exact:.1e} | {grid:.1e} | {grid / exact:.0f}x | {gain.mean():.3f} |", flush=True)


class ForwardTimer:
    """Accumulates, in `seconds`, the time spent in the forward passes of `modules`."""

    def __init__(self, *modules):
        self.seconds = 0.0
        for module in modules:
            module.register_forward_pre_hook(lambda *_: self._add_seconds(-read_clock()))
            module.register_forward_hook(lambda *_: self._add_seconds(read_clock()))

    def _add_seconds(self, seconds):
        self.seconds += seconds


def benchmark_decoding(model_name):
    """Print a table row for each batch size: fused decoding's time, and the part of it in the two models."""
    dtype = loading.resolve_dtype("fastest")
    with torch.device(DEVICE):
        config = MODEL_CONFIGS[model_name]
        models = [transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval() for _ in range(2)]
    for model in models:
        # An untrained model is nearly uniform, which is faster to solve. Give its logits a standard deviation of 3.
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(torch.randn_like(head.weight) * 3 / head.in_features**0.5)
    engine = FusedEngine(FusedModel(*models, TOKENIZERS), [], 2**20)
    timer = ForwardTimer(*models)
    params = GenerationParams(eos="ignore")
    for batch_size in (1, 8, 32):
        prompts = torch.randint(1000, (batch_size, PROMPT_TOKENS)).tolist()
        engine.generate([Request(ids, 3) for ids in prompts], params)
        timer.seconds = 0
        total = time_call(engine.generate, [Request(ids, NEW_TOKENS) for ids in prompts], params)
        overhead = total / timer.seconds - 1
        print(f"| {model_name} | {batch_size} | {timer.seconds:.2f} | {total:.2f} | {overhead:+.1%} |", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    hardware = (
        torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} {platform.machine()} cores"
    )
    print(f"{hardware}, torch {torch.__version__}, models in {loading.resolve_dtype('fastest')}\n")
    print("| Batch | Exact, s per solve | Grid, s per solve | Speedup | Objective gain, nats |\n|---|---|---|---|---|")
    for batch_size, round_count in ((1, 30), (8, 6), (32, 3)):
        benchmark_solvers(batch_size, round_count)
    print("\n| Model | Batch | Two forward passes, s | Fused decoding, s | Overhead |\n|---|---|---|---|---|")
    for model_name in MODEL_CONFIGS:
        benchmark_decoding(model_name)
