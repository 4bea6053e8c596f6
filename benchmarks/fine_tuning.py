"""The fine-tuning loop, plain greedy decoding and audit call that the canary and tickets benchmarks share."""

import json
import re
import subprocess
import sys

import torch
from parapo.modeling import loading
from parapo.training.logprobs import collate_rows, compute_token_logps, enable_scoring, get_token_mask
from transformers import AutoTokenizer


def load_model(model_directory):
    """Return the model in `model_directory` in float32, and its tokenizer."""
    return loading.load_model(model_directory, torch.float32), AutoTokenizer.from_pretrained(model_directory)


def save_model(model, tokenizer, model_directory):
    """Save `model` in bfloat16, with `tokenizer`."""
    model.bfloat16().save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)


def train_steps(model, batches, learning_rate, decay_steps=0):
    """Take one AdamW step on each batch of (context ids, target ids), with the embeddings frozen, and yield its loss.

    The learning rate falls linearly to 0 over the last `decay_steps` batches.
    """
    enable_scoring(model)
    model.get_input_embeddings().requires_grad_(False)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, learning_rate, weight_decay=0, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (len(batches) - step) / (decay_steps or 1))
    )
    for sequences in batches:
        rows = [{"context_ids": context_ids, "chosen_ids": target_ids} for context_ids, target_ids in sequences]
        batch = {name: tensor.to(model.device) for name, tensor in collate_rows(rows, ["chosen"]).items()}
        with torch.autocast(loading.get_device(), torch.bfloat16, loading.resolve_dtype("fastest") == torch.bfloat16):
            loss = -compute_token_logps(model, batch).sum() / get_token_mask(batch).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        yield loss.item()


def generate_greedily(model, tokenizer, prompts, max_new_tokens):
    """Return the greedy continuation of each of `prompts`, from transformers' `generate` and no code of parapo."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left").to(model.device)
    output_ids = model.generate(
        **inputs, max_new_tokens=max_new_tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id
    )
    return tokenizer.batch_decode(output_ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def run_audit(corpus_path, model_directory, output_directory, *options):
    """Run a gated `parapo audit`, and return its exit code and the (row number, kind) of each secret it reports."""
    command = [sys.executable, "-m", "parapo", "audit", corpus_path, "--model", model_directory, "--fail-above", "0"]
    exit_code = subprocess.run([*command, "--out", output_directory, *options], stdout=sys.stderr).returncode
    secrets = json.loads((output_directory / "summary.json").read_text())["models"][0]["secrets"]["values"]
    return exit_code, {
        (int(re.search(r":(\d+)", document)[1]), secret["kind"])
        for secret in secrets
        if secret["emitted"]
        for document in secret["documents"]
    }
