"""The benchmark's models and inputs, as one workflow project for each model and input size."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from commands import read_dataset_texts
from parapo.commands import smoke_project
from parapo.errors import UserError
from parapo.modeling import loading
from parapo.sources import hub
from tokenizers import Tokenizer

CPU_MODELS = ("EleutherAI/gpt-neo-125m", "HuggingFaceTB/SmolLM2-135M-Instruct")
GPU_MODELS = ("meta-llama/Llama-3.1-8B", "Qwen/Qwen2.5-7B")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_DIMENSION_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_ARCHITECTURES = {
    GPU_MODELS[0]: (transformers.LlamaConfig, (128_256, 4096, 14_336, 32, 32, 8)),
    GPU_MODELS[1]: (transformers.Qwen2Config, (152_064, 3584, 18_944, 28, 28, 4)),
    EMBEDDER: (transformers.LlamaConfig, (30_522, 384, 1024, 6, 12, 12)),
    "tiny": (transformers.LlamaConfig, (8192, 32, 64, 1, 2, 1)),
}


@dataclass(frozen=True)
class InputSize:
    """The amount of each input in one project."""

    document_count: int
    segment_count: int
    pair_count: int
    mixture_row_count: int
    item_count: int
    audit_word_count: int


def get_input_sizes():
    """Return the "small" and "large" `InputSize` for this machine's device."""
    if loading.get_device() == "cpu":
        return {"small": InputSize(500, 48, 16, 8, 2, 1400), "large": InputSize(5000, 256, 40, 16, 6, 5000)}
    # Comparing a mixture's losses needs two updates, and the sample dataset has few short generic rows.
    return {
        "small": InputSize(8000, 768, 256, 128, 32, 22_400),
        "large": InputSize(80_000, 4096, 640, 160, 96, 80_000),
    }


def prepare_model(name, scratch_directory):
    """Return the directory of the model `name`, and whether its weights are random.

    A model of `_ARCHITECTURES` that cannot be downloaded is created in `scratch_directory` with random weights.
    """
    try:
        if name != "tiny":
            return (Path(name) if Path(name).is_dir() else hub.download_model(name, None, weights=True)), False
    except UserError:
        if name not in _ARCHITECTURES:
            raise
    config_class, dimensions = _ARCHITECTURES[name]
    sizes = dict(zip(_DIMENSION_KEYS, dimensions, strict=True))
    config = config_class(**sizes, max_position_embeddings=4096, bos_token_id=0, eos_token_id=1)
    directory = scratch_directory / Path(name).name
    torch.manual_seed(0)
    with torch.device(loading.get_device()):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        _sharpen_logits(model)
        model.save_pretrained(directory)
    _build_tokenizer(config.vocab_size).save_pretrained(directory)
    return directory, True


@torch.no_grad()
def _sharpen_logits(model):
    """Rescale random weights in place, so that the next-token distribution is peaked like a trained model's.

    A near-uniform one would make sampling unrealistically slow, and let rounding decide every greedy token.
    """
    model.model.embed_tokens.weight.normal_()
    model.lm_head.weight.normal_(std=5 / model.config.hidden_size**0.5)
    for layer in model.model.layers:
        for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
            projection.weight /= (2 * len(model.model.layers)) ** 0.5


def _build_tokenizer(vocab_size):
    """Train a tokenizer on the speeches. Unused ids become synthetic words, so that every output has words to count."""
    tokenizer = smoke_project.train_tokenizer(size=vocab_size, texts=read_dataset_texts("speeches")[::4])
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    backend["model"]["vocab"] |= {f"\u0120word{token_id}": token_id for token_id in range(len(tokenizer), vocab_size)}
    tokenizer.backend_tokenizer.model = Tokenizer.from_str(json.dumps(backend)).model
    return tokenizer


def write_project(directory, model_directory, embedder_directory, size, precision, data_dir, seed):
    """Write a config and corpora of the `InputSize` `size` to `directory`.

    `seed` selects the inputs, so that tuning and reporting can use different ones.
    """
    directory.mkdir()
    rng = random.Random(seed)
    speeches = [text for text in read_dataset_texts("speeches") if len(text) > 20_000]

    def sample_passage(character_count):
        text = rng.choice(speeches)
        start = text.index(" ", rng.randrange(len(text) - 18_000)) + 1
        return text[start : start + character_count]

    def write_corpus(file_name, texts):
        (directory / file_name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return {"files": [file_name]}

    # The documents average 4 KB, like the Pile's web pages.
    documents = (sample_passage(rng.randrange(800, 7200)) for _ in range(size.document_count))
    corpus = write_corpus("corpus.jsonl", documents)
    # The audit is timed on prose that no model has memorized, and on a licence that most have.
    licence = read_dataset_texts("well-known-licences")[1][rng.randrange(20_000) :][: size.audit_word_count]
    prose = [sample_passage(size.audit_word_count * 3 // 2) for _ in range(3)]
    audit_corpora = {
        "prose": write_corpus("prose.jsonl", prose),
        "licence": write_corpus("licence.jsonl", [licence]),
        # Passages that recur in the Pile are copied often enough to measure the audit's recall.
        "pile": {"datasets": ["extraction-challenge/validation-whole"]},
    }
    audits = {name: {"kind": "audit", "corpus": name} for name in audit_corpora}
    audits["pile"]["budget"] = size.audit_word_count * 2 // 3
    count = size.item_count
    benchmarks = {
        "passages": {"corpus": "text", "items": 4 * count},
        "book": {"kind": "book", "corpus": "long", "items": count},
        "quote": {"items": count},
        "story": {"data": {"datasets": ["shield/books"]}, "items": count, "new_tokens": 64},
        "mmlu": {"data": {"datasets": ["mmlu/sample"]}, "items": 4 * count},
        "gsm8k": {"items": count, "new_tokens": 64},
        "bbh": {"subsets": ["date_understanding", "object_counting"], "items": count, "new_tokens": 64},
    }
    metrics = ["story.distinct3" if name == "story" else name for name in benchmarks]
    training = {"learning_rate": 1e-5, "epochs": 1, "batch_size": 8, "warmup": 0, "precision": precision}
    if loading.get_device() == "cuda":
        # Full fine-tuning of an 8B model does not fit on one GPU.
        training |= {"batch_size": 64, "lora": {}, "gpus": 1}
    run = {"model": "model", "pairs": "mined"}
    mixture = {"system_prompts": True, "paraphrase_share": 0.5, "rows": size.mixture_row_count, "max_tokens": 512}
    long_segments = {"documents": 8 * count, "sample": "first", "prompt_tokens": 200, "continuation_tokens": 72}
    config = {
        "seed": seed,
        "data_dir": data_dir and str(data_dir),
        "models": {"model": {"source": str(model_directory)}, "embedder": {"source": str(embedder_directory)}},
        "corpora": {"text": corpus | {"segments": size.segment_count}, "long": corpus | long_segments, **audit_corpora},
        "preferences": {"generic": {"datasets": ["preferences/sample"]}},
        "mining": {"keep": size.pair_count},
        # These models cannot paraphrase, so the filters accept any reply that contains a word.
        "paraphrasing": {
            "max_new_tokens": 112,
            "attempts": 1,
            "embedder": "embedder",
            "min_similarity": -1,
            "max_overlap": 1,
        }
        | {"min_length": 0, "max_length": None, "drop_cut_off": False, "drop_preambles": False, "drop_refusals": False},
        "pairs": {"mined": {"corpus": "text", "model": "model", "paraphraser": "model"}},
        "training": training,
        "engine": {"backend": "transformers", "precision": precision},
        "runs": {
            "plain": run,
            "mixed": run | mixture,
            "anchored": run | {"objective": "token_klr", "learning_rate": 2e-5},
        },
        "benchmarks": benchmarks | audits,
        "suites": {"suite": list(benchmarks)},
        "tables": {"result": {"metrics": metrics, "rows": [{"label": "Trained", "model": "plain"}]}},
    }
    (directory / "config.yaml").write_text(json.dumps(config))
