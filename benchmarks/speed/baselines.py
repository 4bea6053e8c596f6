"""The baselines: datasets, transformers' `generate`, vLLM and TRL, each used as its documentation shows."""

import time
from functools import cache

import torch
from parapo.artifacts.rows.pairs import count_pair_tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMPORT_STATEMENTS = {
    "segment": "import datasets; from transformers import AutoTokenizer",
    "generate": "from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM",
    "train": "from trl import DPOTrainer",
}
"""The imports that each baseline would need as a separate script."""


def load_model(directory, dtype):
    """Return the unmodified model in `directory`, on `DEVICE`."""
    return AutoModelForCausalLM.from_pretrained(directory, dtype=dtype).to(DEVICE).eval()


@cache
def load_tokenizer(directory):
    """Return the tokenizer in `directory`, cached."""
    return AutoTokenizer.from_pretrained(directory)


def segment_corpus(path, model_directory, length):
    """Return the ids and text of the first `length` tokens of each long enough document in the JSONL file `path`."""
    from datasets import load_dataset

    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    rows = load_dataset("json", data_files=str(path), split="train", streaming=True)
    segments = (tokenizer(row["text"], add_special_tokens=False)["input_ids"][:length] for row in rows)
    return [(ids, tokenizer.decode(ids)) for ids in segments if len(ids) == length]


def _batch_prompts(prompts, batch_size):
    """Yield each batch's indices and left-padded model inputs. Prompts are sorted by length, as in lm-eval."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        batch = [prompts[index] for index in indices]
        ids = torch.tensor([[0] * (len(batch[0]) - len(prompt)) + prompt for prompt in batch])
        mask = torch.tensor([[0] * (len(batch[0]) - len(prompt)) + [1] * len(prompt) for prompt in batch])
        yield indices, {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)}


@torch.inference_mode()
def generate_ids(model, prompts, batch_size, max_new_tokens, stop_ids=(), stop_strings=(), **options):
    """Return each prompt's new ids from `model.generate`, up to a stop token, a stop string or `max_new_tokens`."""
    outputs = {}
    tokenizer = load_tokenizer(model.name_or_path)
    eos_ids = list(stop_ids) or [model.config.vocab_size]
    options = {"do_sample": False, "eos_token_id": eos_ids, "pad_token_id": 0} | options
    for indices, inputs in _batch_prompts(prompts, batch_size):
        prompt_length = inputs["input_ids"].shape[1]

        def has_stop_string(ids, *_, prompt_length=prompt_length, **__):
            suffixes = tokenizer.batch_decode(ids[:, prompt_length:][:, -6:])
            return torch.tensor([any(stop in text for stop in stop_strings) for text in suffixes], device=ids.device)

        criteria = [has_stop_string] if stop_strings else None
        sequences = model.generate(**inputs, max_new_tokens=max_new_tokens, stopping_criteria=criteria, **options)
        for index, ids in zip(indices, sequences[:, prompt_length:].tolist(), strict=True):
            end = next((position for position, token_id in enumerate(ids) if token_id in stop_ids), len(ids))
            outputs[index] = ids[:end]
    return [outputs[index] for index in range(len(prompts))]


def find_fastest_batch_size(model, candidates):
    """Return the candidate batch size that scans fastest, extrapolated from prefill and a few decoding steps."""

    def estimate_seconds_per_row(batch_size):
        prompts = [list(range(10, 74))] * batch_size
        step_times = []

        def record_step_time(ids, *_, **__):
            # Reading a token waits for the GPU.
            ids[0, -1].item()
            step_times.append(time.perf_counter())
            return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

        start_time = time.perf_counter()
        inputs = next(_batch_prompts(prompts, batch_size))[1]
        try:
            model.generate(
                **inputs, min_new_tokens=6, max_new_tokens=6, do_sample=False, stopping_criteria=[record_step_time]
            )
        except torch.OutOfMemoryError:
            return torch.inf
        return (step_times[0] - start_time + 31 * (step_times[-1] - step_times[1]) / 4) / batch_size

    return min(candidates, key=estimate_seconds_per_row)


@torch.inference_mode()
def select_choices(model, prompts, batch_size, choice_ids):
    """Return, for each prompt, the element of `choice_ids` with the highest next-token logit."""
    best_indices = {}
    # With no decoding steps to share, a larger batch on a GPU only adds padding.
    for indices, inputs in _batch_prompts(prompts, 32 if DEVICE == "cuda" else batch_size):
        positions = (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)
        logits = model(**inputs, position_ids=positions, logits_to_keep=1).logits[:, -1]
        best_indices.update(zip(indices, logits[:, choice_ids].argmax(-1).tolist(), strict=True))
    return [choice_ids[best_indices[index]] for index in range(len(prompts))]


def generate_with_vllm(model_directory, prompts, dtype, max_new_tokens, options):
    """Start vLLM with `options`, and return `max_new_tokens` greedy ids for each of the equally long `prompts`."""
    from vllm import LLM, SamplingParams

    engine = LLM(str(model_directory), dtype=dtype, max_model_len=len(prompts[0]) + max_new_tokens + 1, **options)
    sampling = SamplingParams(temperature=0, max_tokens=max_new_tokens, ignore_eos=True)
    results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


def get_fastest_trl_options(rows, batch_size):
    """Return TRL's fastest options: no checkpointing, stored reference log-probs, the largest micro-batch that fits."""
    options = {"activation_checkpointing": False, "precompute_ref_log_probs": True}
    max_length = max(map(count_pair_tokens, rows))
    if DEVICE == "cpu":
        return options | {"micro_batch_size": 2 if max_length > 256 else batch_size}
    # An 8B model with an adapter takes about 20 GB, plus 9 MB for each token.
    max_rows = max(1, int((torch.cuda.mem_get_info()[1] - 20e9) / 9e6 / (2 * max_length)))
    micro_batch_size = min(batch_size, 1 << (max_rows.bit_length() - 1))
    return options | {"micro_batch_size": micro_batch_size, "precompute_ref_batch_size": 2 * micro_batch_size}


def _build_lora_config(training):
    from peft import LoraConfig

    if not training.lora:
        return None
    return LoraConfig(r=training.lora.rank, lora_alpha=training.lora.alpha, target_modules="all-linear")


def _build_trainer_options(training, micro_batch_size):
    return {
        "learning_rate": training.learning_rate,
        "num_train_epochs": training.epochs,
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": training.batch_size // micro_batch_size,
        "train_sampling_strategy": "sequential",
        "use_cpu": DEVICE == "cpu",
        "bf16": training.precision == "bfloat16",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }


def build_token_klr_trainer(model_directory, rows, output_directory, training):
    """Return a `Trainer` that computes Token-KLR from full logits, at the largest micro-batch without checkpointing."""
    from parapo.training.logprobs import collate_rows
    from peft import get_peft_model
    from transformers import Trainer, TrainingArguments
    from trl.trainer.utils import disable_dropout_in_model

    lora = _build_lora_config(training)
    model = load_model(model_directory, "auto" if lora else torch.float32)
    model.get_input_embeddings().requires_grad_(False)
    model.get_output_embeddings().requires_grad_(False)
    disable_dropout_in_model(model)
    torch.manual_seed(training.seed)
    reference_model = None if lora else load_model(model_directory, getattr(torch, training.precision))
    model = get_peft_model(model, lora) if lora else model

    @torch.no_grad()
    def compute_reference_logits(ids):
        if lora:
            with model.disable_adapter():
                return model(ids, use_cache=False).logits
        with torch.autocast(DEVICE, torch.bfloat16, enabled=training.precision == "bfloat16"):
            return reference_model(ids, use_cache=False).logits

    class TokenKlrTrainer(Trainer):
        def compute_loss(self, model, inputs, *_, **__):
            """Return the mean loss. Even rows are anchors, and odd rows are memorized text."""
            ids = inputs["input_ids"][:, :-1]
            labels = inputs["labels"][:, 1:]
            reference_logps = compute_reference_logits(ids).float().log_softmax(-1)
            logps = model(ids, use_cache=False).logits.float().log_softmax(-1)
            kl = torch.nn.functional.kl_div(logps[::2], reference_logps[::2], reduction="none", log_target=True).sum(-1)
            target_ids = labels[1::2, :, None].clamp(min=0)
            current, initial = (values[1::2].gather(-1, target_ids)[..., 0] for values in (logps, reference_logps))
            losses = torch.stack(
                [training.anchor_weight * kl, -2 * torch.nn.functional.logsigmoid(initial - current)], 1
            )
            is_scored = (labels >= 0).view_as(losses)
            return ((losses * is_scored).sum(-1) / is_scored.sum(-1).clamp(min=1)).sum(-1).mean()

    micro_batch_size = get_fastest_trl_options(rows, training.batch_size)["micro_batch_size"]
    arguments = TrainingArguments(str(output_directory), **_build_trainer_options(training, micro_batch_size))
    trainer = TokenKlrTrainer(model, arguments, collate_rows, rows)
    # This makes the trainer average the loss over the micro-batches.
    trainer.model_accepts_loss_kwargs = False
    return trainer


def build_dpo_trainer(model_directory, rows, output_directory, training, micro_batch_size=None, **options):
    """Return a `DPOTrainer` for tokenized `rows`, in order. It skips tokenizing, and its losses match parapo's."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class PretokenizedTrainer(DPOTrainer):
        def _prepare_dataset(self, dataset, *_, **__):
            return dataset

    lora = _build_lora_config(training)
    defaults = _build_trainer_options(training, micro_batch_size or training.batch_size) | {"beta": training.beta}
    examples = [
        {"prompt_ids": row["context_ids"], "chosen_ids": row["chosen_ids"], "rejected_ids": row["rejected_ids"]}
        for row in rows
    ]
    return PretokenizedTrainer(
        AutoModelForCausalLM.from_pretrained(model_directory, dtype="auto" if lora else torch.float32).to(DEVICE),
        args=DPOConfig(str(output_directory), **defaults | options),
        train_dataset=Dataset.from_list(examples),
        processing_class=load_tokenizer(model_directory),
        peft_config=lora,
    )
