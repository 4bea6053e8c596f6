"""The prompts stage: a suite's items as one model's token ids and decoding parameters."""

from collections.abc import Iterator
from pathlib import Path

from parapo.artifacts import files
from parapo.artifacts.rows.evaluation import ItemRow, PromptRow
from parapo.artifacts.task import Task
from parapo.config.kinds import KINDS
from parapo.decoding.task_inputs import load_prompt_encoder
from parapo.errors import UserError
from parapo.evaluation.protocols import PromptContext, get_prompt_builder
from parapo.modeling.tokenization import PromptEncoder
from parapo.stage_settings.evaluation import PromptedBenchmark, PromptsSettings


def build_prompts(task: Task[PromptsSettings]) -> None:
    """Write a prompt for each item of each benchmark. Raises `UserError` if one exceeds the model's context."""
    encoder = load_prompt_encoder(task)
    rows = (
        row
        for benchmark, items_path in zip(task.settings.benchmarks, task.inputs["items"], strict=True)
        for row in _build_benchmark_prompts(benchmark, items_path, encoder, task.settings)
    )
    task.write_rows(PromptRow, rows, {})


def _build_benchmark_prompts(
    benchmark: PromptedBenchmark, items_path: Path, encoder: PromptEncoder, settings: PromptsSettings
) -> Iterator[PromptRow]:
    """Yield a prompt row for each item in `items_path` that the kind's prompt builder does not skip.

    Raises `UserError` if a prompt exceeds the model's context, or if every item is skipped.
    """
    kind = KINDS[benchmark.kind]
    is_split = benchmark.name in settings.split_benchmarks
    context = PromptContext(benchmark, kind, files.read_summary(items_path), encoder, settings.system, is_split)
    build_prompt = get_prompt_builder(kind)
    decoding = context.output_params.model_dump_json()
    choice_ids = encoder.encode_choices(kind.choices)
    prompt_count = 0
    for item in files.stream_rows([items_path], ItemRow):
        prompt = build_prompt(item, context)
        if prompt is None:
            continue
        token_count = len(prompt["context_ids"]) + len(prompt["target_ids"]) + prompt["new_tokens"]
        encoder.check_length(token_count, f"The prompt {item['id']} of {benchmark.name}")
        prompt_count += 1
        yield PromptRow(
            benchmark=benchmark.name,
            id=item["id"],
            cluster=item["cluster"],
            prompt=prompt.get("prompt", item["prompt"]),
            reference=prompt.get("reference", item["reference"]),
            context_ids=prompt["context_ids"] or encoder.build_scoring_context(None),
            target_ids=prompt["target_ids"],
            new_tokens=prompt["new_tokens"],
            detail=item.get("detail"),
            decoding=prompt.get("decoding", decoding),
            seed=files.derive_seed(benchmark.seed, item["id"]),
            choice_ids=choice_ids,
            rival_ids=prompt.get("rival_ids"),
        )
    if not prompt_count:
        raise UserError(
            f"No item of {benchmark.name} both fits {encoder.name} and is longer than its prefix. Lower "
            f"prefix_tokens ({benchmark.prefix_tokens}), or use a model with a longer context."
        )
