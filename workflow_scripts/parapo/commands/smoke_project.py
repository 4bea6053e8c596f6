"""A complete project on a tiny Llama model that has memorized part of its corpus. It needs no download."""

import json
import os
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.config.load import load_config
from parapo.config.schema import merge_mappings
from parapo.sources import catalog
from parapo.workflow import runner, tasks
from parapo.workflow.graph import Graph
from parapo.workflow.jobs import collect_dependencies

DOCUMENT_COUNT = 96
MEMORIZED_COUNT = 48
SEGMENT_TOKENS = 32
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def load_texts() -> list[str]:
    """Return the corpus: an 80-word excerpt from each of `DOCUMENT_COUNT` built-in speeches."""
    speeches = catalog.list_dataset_paths("speeches")[:DOCUMENT_COUNT]
    return [" ".join(path.read_text(encoding="utf-8").split()[200:280]) for path in speeches]


def train_tokenizer(*, bos: bool = True, size: int = 512, texts: list[str] | None = None) -> PreTrainedTokenizerFast:
    """Return a byte-level BPE tokenizer with `size` tokens and a chat template, trained on `texts` or the corpus."""
    special_tokens = ["<|start|>", "<|end|>", "<|turn|>"]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts or load_texts(), trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<|start|> $A", special_tokens=[("<|start|>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=special_tokens[0] if bos else None,
        eos_token=special_tokens[1],
        chat_template=_CHAT_TEMPLATE,
    )


def write_model(directory: Path) -> None:
    """Save a 2-layer model that has memorized the first `SEGMENT_TOKENS` tokens of `MEMORIZED_COUNT` documents."""
    torch.manual_seed(0)
    tokenizer = train_tokenizer()
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=1024, bos_token_id=0, eos_token_id=1, **shape)
    )
    input_ids = torch.tensor(
        [row[: SEGMENT_TOKENS + 1] for row in tokenizer(load_texts()[:MEMORIZED_COUNT])["input_ids"]]
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(100):
        model(input_ids=input_ids, labels=input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def write_project(directory: Path) -> JsonObject:
    """Write the model and the corpus to `directory`. Return a config whose paths are relative to that directory."""
    write_model(directory / "model")
    (directory / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in load_texts()))
    rows = [{"label": "Base", "model": "tiny"}, {"label": "+ ParaPO", "model": "parapo"}]
    return {
        "models": {"tiny": {"source": "./model", "chat": False}},
        "corpora": {"text": {"files": ["corpus.jsonl"], "held_out": 24}},
        "mining": {"prompt_tokens": SEGMENT_TOKENS // 2, "continuation_tokens": SEGMENT_TOKENS // 2, "keep": 16},
        # The model cannot paraphrase, so the filters accept any output.
        "paraphrasing": {"max_new_tokens": 24, "drop_cut_off": False, "min_length": 0, "max_length": None}
        | {"min_similarity": -1, "embedder": "tiny"},
        "pairs": {"mined": {"corpus": "text", "model": "tiny", "paraphraser": "tiny"}},
        "training": {"learning_rate": 1e-3, "batch_size": 4, "precision": "float32", "save_dtype": "float32"},
        "engine": {"backend": "transformers", "precision": "float32"},
        "runs": {"parapo": {"model": "tiny", "pairs": "mined"}},
        "benchmarks": {"perplexity": {"kind": "perplexity", "corpus": "text", "part": "held_out"}},
        "suites": {"both": ["heldout", "perplexity"]},
        "tables": {"table1": {"metrics": ["heldout", "perplexity", "distinct3"], "rows": rows}},
    }


def build_project(directory: Path) -> None:
    """Create the project in `directory` and run all of its jobs in this process, so that torch is imported once."""
    runner.enable_offline_mode()
    directory.mkdir()
    os.chdir(directory)
    anchored_run: JsonObject = {
        "model": "tiny",
        "pairs": "mined",
        "objective": "token_klr",
        "system_prompts": True,
        "steps": 6,
    }
    anchored_run["budget"] = {"perplexity": "development", "rise": 0.5}
    extra_config = {
        "corpora": {"text": {"development": 8}, "few": {"files": ["corpus.jsonl"], "documents": 8}},
        "runs": {"anchored": anchored_run},
        "defences": {"fused": {"models": ["tiny", "parapo"]}},
        "benchmarks": {
            "development": {"kind": "perplexity", "corpus": "text", "part": "development"},
            "audit": {"kind": "audit", "corpus": "few"},
        },
        "tables": {"audited": {"metrics": ["audit"], "rows": [{"label": "Base", "model": "tiny"}]}},
        "build": ["table1", "audited"],
    }
    raw_config = merge_mappings(write_project(Path()), extra_config)
    raw_config["tables"]["table1"]["rows"] += [{"label": name, "model": name} for name in ("fused", "anchored")]
    Path("config.yaml").write_text(json.dumps(raw_config))
    config = load_config([Path("config.yaml")])
    for job in collect_dependencies(Graph(config).get_target_jobs("all")):
        runner.execute_task(tasks.build_task(config, job))
        files.remove_path(job.partial_directory)


if __name__ == "__main__":
    build_project(Path(sys.argv[1]))
