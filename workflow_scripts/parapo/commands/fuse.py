"""`parapo fuse`: generate from two fused models, without a config file."""

import tempfile
from pathlib import Path
from typing import Annotated

from parapo.artifacts import files
from parapo.artifacts.progress import log_activity
from parapo.artifacts.rows.evaluation import FusedRow, PromptRow
from parapo.artifacts.task import log
from parapo.commands.options import FuseOptions
from parapo.commands.standalone import check_not_input, lock_partial_directory, prepare_task
from parapo.config.output_params import OutputParams
from parapo.config.settings import EngineSettings
from parapo.errors import UserError
from parapo.sources import local, readers
from parapo.sources.documents import SourceFile, read_records
from parapo.stage_settings.base import SubjectSettings, store_as


class FuseSettings(SubjectSettings):
    """The settings that determine the outputs of `parapo fuse`, and so identify its resumable work."""

    chat: bool | None
    system: str | None
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int
    precision: str
    prompts_digest: Annotated[str, store_as("prompts")]


def generate_fused(
    first_model: str,
    second_model: str,
    prompts: list[str],
    prompts_path: Path | None,
    output_path: Path | None,
    options: FuseOptions,
) -> None:
    """Generate from `prompts` and those in `prompts_path`. Write the outputs to `output_path`, or else print them."""
    texts = [readers.replace_surrogates(prompt) for prompt in prompts]
    if prompts_path:
        texts += _read_prompts(prompts_path)
    if not texts:
        raise UserError("There are no prompts. Give one or more prompts, or --prompts with a file that has some.")
    models = {"model": first_model, "other": second_model}
    if output_path:
        if prompts_path:
            check_not_input(output_path, list(local.expand_patterns([prompts_path])))
        _write_outputs(models, texts, output_path, options)
        log.info("Wrote %s", output_path)
        return
    with tempfile.TemporaryDirectory(prefix="parapo-") as temporary_directory:
        temporary_path = Path(temporary_directory, "outputs.parquet")
        _write_outputs(models, texts, temporary_path, options)
        for row in files.read_rows(temporary_path, FusedRow):
            print(f"> {row['prompt']}\n{row['output']}\n" if len(texts) > 1 else row["output"])


def _read_prompts(pattern: Path) -> list[str]:
    """Return the non-blank lines of plain text files, and the `prompt` field of each row of other files."""
    texts: list[str] = []
    for path, label in local.expand_patterns([pattern]).items():
        for record in read_records([SourceFile(label, [path])], "prompt"):
            text = record.get_field("prompt")
            texts += filter(str.strip, text.split("\n")) if readers.is_single_document(path) else [text]
    return texts


def _write_outputs(models: dict[str, str], texts: list[str], output_path: Path, options: FuseOptions) -> None:
    """Generate from each of `texts`. `models` maps the input roles `model` and `other` to the two models."""
    from parapo.decoding.task_inputs import load_prompt_encoder
    from parapo.evaluation.generate import generate_resumable

    settings = FuseSettings(
        model=models["model"],
        other=models["other"],
        engine=EngineSettings(precision=options.precision),
        prompts_digest=files.hash_json(texts),
        **options.model_dump(),
    )
    task = prepare_task("generate", settings, models, {}, output_path)
    if task.get_input("model").resolve() == task.get_input("other").resolve():
        raise UserError(
            f"Both models are the same ({settings.model}), and fusing a model with itself protects nothing. Give two "
            "models that were trained on different works."
        )
    log_activity(f"Generating from {settings.model} and {settings.other}")
    encoder = load_prompt_encoder(task)
    output_params = OutputParams(eos="stop", temperature=options.temperature, top_p=options.top_p)

    def build_prompt(number: int, text: str) -> PromptRow:
        """Return the row for the prompt `text`, with the id `number`. Raises `UserError` if it exceeds the context."""
        context_ids = encoder.encode_question(text, options.system) or encoder.build_scoring_context(None)
        encoder.check_length(len(context_ids) + options.max_new_tokens, f"Prompt {number}, with --max-new-tokens,")
        return PromptRow(
            benchmark="",
            id=str(number),
            cluster=number,
            prompt=text,
            reference="",
            context_ids=context_ids,
            target_ids=[],
            new_tokens=options.max_new_tokens,
            decoding=output_params.model_dump_json(),
            seed=files.derive_seed(options.seed, number),
        )

    prompts = [build_prompt(number, text) for number, text in enumerate(texts, 1)]
    with lock_partial_directory(task.partial_directory):
        task.write_rows(FusedRow, generate_resumable(task, encoder, prompts), {})
