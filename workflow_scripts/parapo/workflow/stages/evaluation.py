"""The stages from a benchmark's items to their scores."""

from parapo.config.defences import DEFENCES
from parapo.config.kinds import KINDS
from parapo.plugins import get_plugin_files, hash_plugin_files
from parapo.stage_settings.base import SubjectSettings
from parapo.stage_settings.evaluation import (
    DataItemsSettings,
    HarnessRunSettings,
    ItemSelection,
    ItemsSettings,
    PromptedBenchmark,
    PromptsSettings,
    ScoreSettings,
    SegmentItemsSettings,
    SplitItemsSettings,
)
from parapo.workflow import names
from parapo.workflow.jobs import Job, Stage
from parapo.workflow.stages.base import JobFactory, register_stage, require_key


@register_stage(
    Stage(
        "items",
        "parapo.evaluation.items:build_items",
        ItemsSettings,
        {"benchmark_items": "work/items/{benchmark}.parquet"},
        placement="local",
    )
)
def build_items_job(factory: JobFactory, benchmark: str) -> Job:
    """Return the job that reads `benchmark`'s items from data files, a split, a corpus or a pair set."""
    entry = factory.config.benchmarks[benchmark]
    seed = factory.config.seed
    if entry.data:
        plugin_files = get_plugin_files(KINDS, [entry.kind])
        selection = ItemSelection(kind=entry.kind, item_count=entry.items, subsets=entry.subsets, seed=seed)
        return Job(
            DataItemsSettings(benchmark=benchmark, selection=selection, plugins=hash_plugin_files(plugin_files)),
            {"data": [factory.get_data_job("benchmarks", benchmark)]},
            plugin_files=plugin_files,
        )
    if entry.split:
        return Job(
            SplitItemsSettings(part=entry.part, item_count=entry.items, seed=seed),
            {"split": [factory.get_job("split_data", split=entry.split)]},
        )
    model = require_key(entry.tokenizer, f"benchmarks.{benchmark}.tokenizer")
    if entry.corpus:
        segments_job = factory.get_segments_job(entry.corpus, model)
    else:
        segments_job = factory.get_job("select", pairs=require_key(entry.pairs, f"benchmarks.{benchmark}.pairs"))
    settings = SegmentItemsSettings(
        benchmark=benchmark, model=model, part=entry.part, item_count=entry.items, seed=seed
    )
    inputs = {
        "segments": [segments_job],
        "model": [factory.get_tokenizer_job(model)],
        "excluded": factory.get_items_jobs(entry.exclude),
    }
    return Job(settings, inputs)


@register_stage(
    Stage(
        "prompts",
        "parapo.evaluation.prompts:build_prompts",
        PromptsSettings,
        {"prompts": "work/prompts/{subject}/{suite}.parquet"},
        placement="local",
    )
)
def build_prompts_job(factory: JobFactory, subject: str, suite: str) -> Job:
    """Return the job that encodes the prompts of `suite` with `subject`'s tokenizer and system prompt."""
    config = factory.config
    model, system = factory.subjects[subject]
    benchmark_names = factory.get_suite_benchmarks(suite)
    benchmarks = []
    token_count = 0
    bounded_token_count = 0
    for name in benchmark_names:
        entry = config.benchmarks[name]
        kind = factory.get_kind(name)
        benchmarks.append(
            PromptedBenchmark(
                name=name,
                kind=entry.kind,
                new_tokens=entry.new_tokens,
                bare=entry.bare,
                prefix_tokens=entry.prefix_tokens,
                seed=config.seed if kind.generation.temperature else None,
            )
        )
        # Most outputs end well before the kind's token limit.
        tokens_per_prompt = kind.prompt_tokens + (entry.new_tokens or kind.new_tokens // 3)
        token_count += factory.estimate_prompt_count(name) * tokens_per_prompt
        bounded_token_count += _bound_prompt_count(factory, name) * tokens_per_prompt
    plugin_files = get_plugin_files(KINDS, [benchmark.kind for benchmark in benchmarks])
    settings = PromptsSettings(
        model=config.get_base_model(model),
        chat=factory.get_chat(model),
        system=system,
        benchmarks=benchmarks,
        split_benchmarks=[name for name in benchmark_names if config.benchmarks[name].split],
        plugins=hash_plugin_files(plugin_files),
    )
    inputs = {"items": factory.get_items_jobs(benchmark_names), "model": [factory.get_tokenizer_job(model)]}
    return Job(
        settings, inputs, plugin_files=plugin_files, token_count=token_count, bounded_token_count=bounded_token_count
    )


@register_stage(
    Stage(
        "generate",
        "parapo.evaluation.generate:generate_outputs",
        SubjectSettings,
        {"generations": "work/generations/{subject}/{suite}.parquet"},
        placement="gpu",
        target="generations",
    )
)
def build_generate_job(factory: JobFactory, subject: str, suite: str) -> Job:
    """Return the job that runs `subject` on the prompts of `suite`."""
    config = factory.config
    model, system = factory.subjects[subject]
    base_subject = names.format_subject(config.get_base_model(model), system)
    prompts_job = factory.get_job("prompts", subject=base_subject, suite=suite)
    settings, inputs = resolve_decoding(factory, model)
    return Job(
        settings,
        {"prompts": [prompts_job]} | inputs,
        model_count=len(config.get_member_models(model)),
        token_count=prompts_job.token_count,
        bounded_token_count=prompts_job.bounded_token_count,
    )


@register_stage(
    Stage(
        "score",
        "parapo.evaluation.score:score_outputs",
        ScoreSettings,
        {"item_scores": "work/item_scores/{subject}/{suite}.parquet"},
        placement="local",
    )
)
def build_score_job(factory: JobFactory, subject: str, suite: str) -> Job:
    """Return the job that scores `subject`'s outputs for `suite`."""
    benchmarks = {name: factory.config.benchmarks[name] for name in factory.get_suite_benchmarks(suite)}
    kinds = {name: entry.kind for name, entry in benchmarks.items()}
    plugin_files = get_plugin_files(KINDS, kinds.values())
    settings = ScoreSettings(
        scoring=factory.config.scoring,
        kinds=kinds,
        languages={name: entry.language for name, entry in benchmarks.items() if entry.language},
        plugins=hash_plugin_files(plugin_files),
    )
    inputs = {
        "generations": [factory.get_job("generate", subject=subject, suite=suite)],
        "punkt": [factory.get_data_job("benchmarks", name) for name in kinds if factory.get_kind(name).scorer_datasets],
    }
    return Job(settings, inputs, plugin_files=plugin_files)


@register_stage(
    Stage(
        "run_task",
        "parapo.evaluation.harness:run_task",
        HarnessRunSettings,
        {"item_scores": "work/lm_eval_scores/{subject}/{benchmark}.parquet"},
        placement="gpu",
        target="generations",
    )
)
def build_run_task_job(factory: JobFactory, subject: str, benchmark: str) -> Job:
    """Return the job that scores `subject` on the lm-eval task of `benchmark`."""
    config = factory.config
    entry = config.benchmarks[benchmark]
    model, system = factory.subjects[subject]
    decoding_settings, inputs = resolve_decoding(factory, model, factory.get_chat(model))
    settings = HarnessRunSettings(
        **dict(decoding_settings),
        benchmark=benchmark,
        task=require_key(entry.task, f"benchmarks.{benchmark}.task"),
        item_count=entry.items,
        system=system,
        seed=config.seed,
    )
    return Job(
        settings,
        {"task": [factory.get_job("fetch_task", benchmark=benchmark)]} | inputs,
        model_count=len(config.get_member_models(model)),
        token_count=factory.estimate_prompt_count(benchmark) * factory.get_kind(benchmark).prompt_tokens,
    )


def _bound_prompt_count(factory: JobFactory, benchmark: str) -> int:
    """Return the estimated prompt count of `benchmark`, capped by the configured size of its pair set or corpus."""
    config = factory.config
    entry = config.benchmarks[benchmark]
    limits = [factory.estimate_prompt_count(benchmark)]
    if entry.pairs:
        limits.append(config.mining.keep)
    elif entry.corpus:
        corpus = config.corpora[entry.corpus]
        part_size = {"held_out": corpus.held_out, "development": corpus.development}.get(entry.part, corpus.segments)
        # With `cut: all`, a part's size may count documents that each have many segments.
        if isinstance(part_size, int) and (entry.part == "all" or corpus.cut != "all"):
            limits.append(part_size)
    return min(limits)


def resolve_decoding(
    factory: JobFactory, model: str, chat: bool | None = None
) -> tuple[SubjectSettings, dict[str, list[Job]]]:
    """Return the settings and the inputs that a job needs to decode from a model, a run or a defence.

    A job that builds its own prompts passes the base model's `chat` key.
    """
    config = factory.config
    members = dict(zip(("model", "other"), config.get_member_models(model), strict=False))
    inputs = {role: [factory.get_weights_job(name)] for role, name in members.items()}
    defence = config.defences.get(model)
    if defence is None:
        return SubjectSettings(model=model, chat=chat, engine=factory.engine_settings), inputs
    options = DEFENCES[defence.method].options
    settings = SubjectSettings(
        model=members["model"],
        chat=chat,
        other=members.get("other"),
        engine=factory.engine_settings,
        method=defence.method,
        words=defence.words if "words" in options else None,
        ngram=defence.ngram if "ngram" in options else None,
        max_words=defence.max_words if "max_words" in options else None,
        secret_patterns=defence.secret_patterns if "secret_patterns" in options else [],
    )
    if defence.protect is None:
        base_models = dict.fromkeys(map(config.get_base_model, defence.models))
        inputs["checks"] = [factory.get_job("check_pair", pair="+".join(base_models))] if len(base_models) > 1 else []
    elif defence.protect in config.splits:
        settings = settings.model_copy(update={"protected_source": "split"})
        inputs["protected"] = [factory.get_job("split_data", split=defence.protect)]
    else:
        publisher = factory.get_publisher(defence.protect)
        reader = factory.get_reader(defence.protect)
        settings = settings.model_copy(update={"protected_source": "corpus", "reader": reader, "publisher": publisher})
        inputs |= factory.get_publisher_inputs(publisher)
        inputs["protected"] = [factory.get_data_job("corpora", defence.protect)]
    return settings, inputs
