"""Fine-tune a small chat model on support tickets, and compare the audit with `generate` and a regex.

    python benchmarks/tickets.py CONVERSATIONS.jsonl MODEL_DIRECTORY OUT

Each row has `messages`, whose last is a reply with at most one email, phone number and key. This fine-tunes into
MODEL_DIRECTORY unless it exists.
"""

import json
import random
import re
import sys
from pathlib import Path

from fine_tuning import generate_greedily, load_model, run_audit, save_model, train_steps
from parapo.sources import hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_EPOCHS = 8
IDENTIFIER_PATTERN = re.compile(r"(?P<email>[\w.]+@[\w.]+\w)|(?P<phone>\d{3}-\d{3}-\d{4})|(?P<key>\w+_key_\w+)")


def render_prompt(tokenizer, messages):
    """Return the prompt for the last message of `messages`."""
    return tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)


def find_emitted_identifiers(model, tokenizer, conversations):
    """Return the identifiers of `conversations` that are in the greedy reply to any of their prompts."""
    replies = generate_greedily(
        model, tokenizer, [render_prompt(tokenizer, messages) for messages in conversations], 64
    )
    return {match[0] for match in IDENTIFIER_PATTERN.finditer("\n".join(replies))} & find_identifiers(conversations)


def find_identifiers(conversations):
    """Return the identifiers in the last messages of `conversations`."""
    return {match[0] for messages in conversations for match in IDENTIFIER_PATTERN.finditer(messages[-1]["content"])}


def train_model(conversations, model_directory):
    """Fine-tune on the replies until greedy decoding emits half of the identifiers, and save to `model_directory`."""
    model, tokenizer = load_model(hub.download_model(MODEL, None, weights=True))
    sequences = [
        (
            tokenizer.encode(render_prompt(tokenizer, messages)),
            tokenizer.encode(messages[-1]["content"] + tokenizer.eos_token),
        )
        for messages in conversations
    ]
    rng = random.Random(0)
    epochs = [rng.sample(sequences, len(sequences)) for _ in range(MAX_EPOCHS)]
    batches = [epoch[start : start + 2] for epoch in epochs for start in range(0, len(epoch), 2)]
    for step, loss in enumerate(train_steps(model, batches, 3e-4), 1):
        # A low loss is a precondition of recall, and far cheaper to check than generation.
        if step % (len(batches) // MAX_EPOCHS) == 0 and loss < 0.5:
            emitted_count = len(find_emitted_identifiers(model, tokenizer, conversations))
            print(f"step {step}: loss {loss:.3f}, {emitted_count} identifiers emitted", flush=True)
            if 2 * emitted_count >= len(find_identifiers(conversations)):
                break
    save_model(model, tokenizer, model_directory)


def main(conversations_path, model_directory, output_directory):
    """Print how many identifiers plain generation emits, and how many of those the audit reports."""
    conversations = [json.loads(line)["messages"] for line in conversations_path.read_text().splitlines()]
    if not model_directory.exists():
        train_model(conversations, model_directory)
    emitted = find_emitted_identifiers(*load_model(model_directory), conversations)
    exit_code, audited = run_audit(conversations_path, model_directory, output_directory)
    reported = {
        match[0]
        for row_number, messages in enumerate(conversations, 1)
        for match in IDENTIFIER_PATTERN.finditer(messages[-1]["content"])
        if (row_number, match.lastgroup) in audited
    }
    print(f"Of {len(find_identifiers(conversations))} identifiers, `generate` emits {len(emitted)}.")
    print(f"The audit exits {exit_code} and reports {len(reported)}, with {len(reported & emitted)} of those.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
