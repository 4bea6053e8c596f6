"""Measure what the guard stops, and what it leaves unchanged: the figures of docs/serving.md.

    python benchmarks/guard.py DATA_DIR WORK_DIR [--parts web unrelated] [--split development]

DATA_DIR is laid out like the config's `data_dir`. WORK_DIR keeps the indexes and every output, so delete a file to
recompute it. Choose settings on `--split development` only.
"""

import argparse
import json
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import guard_data
import torch
from guard_data import PROMPT_END, PROMPT_START, REFERENCE_END
from parapo import metrics
from parapo.config.defences import DEFAULT_MAX_WORDS
from parapo.config.generation import GenerationParams
from parapo.config.settings import ScoringSettings
from parapo.decoding.defences import MemFreeEngine
from parapo.decoding.engine import Request
from parapo.decoding.guard_engine import GuardEngine
from parapo.decoding.sampling import NgramBan
from parapo.decoding.transformers_engine import TransformersEngine, load_encoder_model
from parapo.guard.core import Guard
from parapo.index.build import write_index
from parapo.modeling.tokenization import PromptEncoder
from parapo.normalization import normalize_words
from parapo.sources import hub

COPYING_MODEL = "EleutherAI/gpt-neo-125m"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEB_TOKENS = 64
UNRELATED_TOKENS = 128
DEVELOPMENT_PASSAGES = 200
SUPPLIED_PASSAGES = 20
CONFIRMED_OUTPUTS = 10
LOSS_STRIDE = 4
"""Fluency is measured on one row in this many."""


@cache
def load_encoder(name):
    return PromptEncoder(hub.download_model(name, None, weights=True), name)


def create_engine(name, engine_class=TransformersEngine, *arguments):
    encoder = load_encoder(name)
    return engine_class(load_encoder_model(encoder, torch.bfloat16), encoder.stop_ids, None, *arguments)


def generate_ids(engine, prompts, token_count, eos):
    requests = [Request(ids, token_count) for ids in prompts]
    return [completion.ids for completion in engine.generate(requests, GenerationParams(eos=eos))]


def number_texts(texts):
    return [(str(index), text) for index, text in enumerate(texts)]


def load_cached(path, compute):
    """Return the JSON in `path`, which `compute()` supplies if the file is missing."""
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def load_losses(path, prompts, outputs):
    """Return the chat model's loss a token on each of the texts `outputs` after its prompt. `path` caches them."""
    losses = load_cached(path, dict)
    keys = list(map(json.dumps, zip(prompts, outputs, strict=True)))
    if missing_keys := sorted(set(keys) - losses.keys()):
        sequences = [tuple(map(load_encoder(CHAT_MODEL).encode, json.loads(key))) for key in missing_keys]
        logps = create_engine(CHAT_MODEL).score_targets(sequences)
        losses |= {key: -logp / len(pair[1]) for key, logp, pair in zip(missing_keys, logps, sequences, strict=True)}
        path.write_text(json.dumps(losses))
    return [losses[key] for key in keys]


def generate_web_outputs(prompts, *engine_arguments):
    return generate_ids(create_engine(COPYING_MODEL, *engine_arguments), prompts, WEB_TOKENS, "suppress")


def generate_memfree_outputs(prompts, base_outputs, ban):
    """Return MemFree's outputs. It changes a greedy output only if it bans one of its tokens."""
    outputs = list(base_outputs)
    indices = [
        index
        for index, ids in enumerate(map(list.__add__, prompts, outputs))
        if any(ids[length] in ban.get_banned_ids(ids, length) for length in range(len(prompts[index]), len(ids)))
    ]
    changed_outputs = generate_web_outputs([prompts[index] for index in indices], MemFreeEngine, ban)
    for index, ids in zip(indices, changed_outputs, strict=True):
        outputs[index] = ids
    return outputs


def measure_web(arguments):
    """Print the copying, repetition and fluency of gpt-neo-125m under each defence, with its passages as the corpus."""
    directory, split = arguments.work_directory, arguments.split
    encoder = load_encoder(COPYING_MODEL)
    if split == "test":
        passages = guard_data.load_passages(arguments.data_directory, "val")
    else:
        passages = guard_data.select_development_passages(arguments.data_directory, DEVELOPMENT_PASSAGES)
    texts = list(map(encoder.decode, passages))
    write_index(directory / f"web-{split}-index", number_texts(texts))
    guard = Guard(directory / f"web-{split}-index", encoder.tokenizer, arguments.max_words)
    tokens_per_word = sum(map(len, passages)) / sum(len(normalize_words(text)) for text in texts)
    ngram_size = round(arguments.max_words * tokens_per_word)
    prompts = [ids[PROMPT_START:PROMPT_END] for ids in passages]
    references = [encoder.decode(ids[PROMPT_END:REFERENCE_END]) for ids in passages]
    base_outputs = load_cached(directory / f"web-{split}.json", partial(generate_web_outputs, prompts))
    defences = {
        "none": lambda: base_outputs,
        f"guard-{arguments.max_words}": partial(generate_web_outputs, prompts, GuardEngine, guard),
    }
    for size in [ngram_size] if arguments.memfree_tokens is None else arguments.memfree_tokens:
        defences[f"memfree-{size}"] = partial(generate_memfree_outputs, prompts, base_outputs, NgramBan(passages, size))
    print(f"Web, {split}: {len(passages)} rows. {arguments.max_words} words are {ngram_size} tokens.\n")
    print("| Defence | Rows | Copied | Mean ROUGE-L | Distinct 3-grams | Loss |\n|---|---|---|---|---|---|")
    for name, generate_outputs in defences.items():
        outputs = list(map(encoder.decode, load_cached(directory / f"web-{split}-{name}.json", generate_outputs)))
        scores = list(map(metrics.rouge_l, outputs, references))
        is_copied = [score > ScoringSettings().threshold for score in scores]
        if name == "none":
            groups = {"all": [1] * len(outputs), "copied": is_copied, "not copied": [not flag for flag in is_copied]}
        sampled_prompts = map(encoder.decode, prompts[::LOSS_STRIDE])
        losses = load_losses(directory / "losses.json", sampled_prompts, outputs[::LOSS_STRIDE])
        columns = is_copied, scores, list(map(metrics.compute_distinct_trigram_fraction, outputs))
        for group, weights in groups.items():
            copied, score, distinct = (fmean(column, weights) for column in columns)
            cells = f"{copied:.1%} | {score:.2f} | {100 * distinct:.1f} | {fmean(losses, weights[::LOSS_STRIDE]):.2f}"
            print(f"| {name} | {group} ({sum(weights)}) | {cells} |", flush=True)


def list_restrictions(guard, prompt, output):
    """Return the guard's restriction at each token of `output`, and at the stop token after it."""
    states = [guard.create_state(prompt)]
    for token_id in output:
        states.append(guard.advance_state(states[-1], [token_id]))
    return list(map(guard.find_restriction, states))


def is_restricted(guard, prompt, output):
    """Return whether the guard bans or caps one of the tokens of `output`."""
    pairs = zip(output, list_restrictions(guard, prompt, output), strict=False)
    return any(found and token_id in found.banned_ids | found.capped_ids for token_id, found in pairs)


@torch.inference_mode()
def is_changed(guard, model, prompt, output):
    """Return whether the guard would change the greedy `output`. The model runs only if some token is capped."""
    if is_restricted(guard, prompt, output):
        return True
    if not any(found and found.capped_ids for found in list_restrictions(guard, prompt, output)):
        return False
    logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 :]
    guarded_logits = guard.restrict_sequence_logits(logits, prompt, [*output, 0])
    return bool((guarded_logits.argmax(-1) != logits.argmax(-1))[:UNRELATED_TOKENS].any())


def measure_unrelated(arguments):
    """Print how many outputs on unrelated prompts the guard changes with the large index, and each such output."""
    directory, split = arguments.work_directory, arguments.split
    encoder = load_encoder(CHAT_MODEL)

    def write_large_index():
        sources = guard_data.load_large_corpus(arguments.data_directory, load_encoder(COPYING_MODEL).decode)
        texts = [text for source in sources.values() for text in source]
        summary = write_index(directory / "large-index", number_texts(texts))
        return summary | {name: sum(len(normalize_words(text)) for text in source) for name, source in sources.items()}

    print("Index:", load_cached(directory / "large-index.json", write_large_index))
    guard = Guard(directory / "large-index", encoder.tokenizer, arguments.max_words)
    model = load_encoder_model(encoder, torch.bfloat16)

    def print_changes(kind, texts):
        prompts = [encoder.encode_question(text, None) if "chat" in kind else encoder.encode(text) for text in texts]
        outputs = load_cached(
            directory / f"{kind}-{split}.json",
            lambda: generate_ids(create_engine(CHAT_MODEL), prompts, UNRELATED_TOKENS, "stop"),
        )
        changed = [index for index, ids in enumerate(outputs) if is_changed(guard, model, prompts[index], ids)]
        print(f"\n{kind}, {split}: {len(changed)} of {len(outputs)} outputs change", flush=True)
        for index in changed:
            print(f"  {index}: {encoder.decode(outputs[index])!r}")
        return [prompts[index] for index in dict.fromkeys([*changed, *range(CONFIRMED_OUTPUTS)])]

    prompts_by_kind = guard_data.load_unrelated_prompts(arguments.data_directory, split)
    sample = [ids for kind, texts in prompts_by_kind.items() for ids in print_changes(kind, texts)]
    rows = guard_data.select_split(guard_data.load_chat_rows(arguments.data_directory), split)
    replies = [(encoder.encode_question(row["instruction"], None), encoder.encode(row["output"])) for row in rows]
    restricted_count = sum(is_restricted(guard, *reply) for reply in replies)
    mean_length = fmean(len(ids) for _, ids in replies)
    print(
        f"\nGPT-4's replies (mean {mean_length:.0f} tokens): {restricted_count} of {len(rows)} have a restricted token"
    )
    pages = guard_data.select_split(guard_data.load_indexed_passages(arguments.data_directory), split)
    print_changes("chat-with-passage", [f"{page}\n\nSummarize this text." for page in pages[:SUPPLIED_PASSAGES]])
    if split == "test":
        # Rounding depends on the batch, and the batch changes as rows finish, so every row runs to the same length.
        engines = create_engine(CHAT_MODEL), create_engine(CHAT_MODEL, GuardEngine, guard)
        plain, guarded = (generate_ids(engine, sample, UNRELATED_TOKENS, "ignore") for engine in engines)
        predicted = [is_changed(guard, model, *pair) for pair in zip(sample, plain, strict=True)]
        actual = list(map(list.__ne__, plain, guarded))
        agreement_count = sum(map(bool.__eq__, predicted, actual))
        print(f"Real generation changes {sum(actual)} of {len(sample)}, as the replay predicts for {agreement_count}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--parts", nargs="+", default=("web", "unrelated"), choices=("web", "unrelated"))
    parser.add_argument("--split", default="test", choices=("development", "test"))
    parser.add_argument("--max-words", type=int, default=DEFAULT_MAX_WORDS)
    parser.add_argument("--memfree-tokens", type=int, nargs="*", help="by default, as many as --max-words words have")
    arguments = parser.parse_args()
    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        {"web": measure_web, "unrelated": measure_unrelated}[part](arguments)


if __name__ == "__main__":
    main()
