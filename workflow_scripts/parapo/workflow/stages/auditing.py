"""The stages that audit a model for copying a corpus."""

from parapo.config.kinds import DEFAULT_AUDIT_WORDS
from parapo.stage_settings.auditing import CutPassagesSettings, ProbeSettings
from parapo.stage_settings.checks import CheckSettings
from parapo.workflow.jobs import Job, Stage
from parapo.workflow.stages.base import JobFactory, register_stage, require_key
from parapo.workflow.stages.evaluation import resolve_decoding

_TOKENS_PER_WORD = 6
"""For resource estimates: the tokens that an audit processes for each word, over all layouts and probes."""
_CHECK_TOKENS = 20_000
"""For resource estimates: the tokens that the health probe processes."""
_STRESS_TOKENS_PER_WORD = 60


@register_stage(
    Stage(
        "cut_passages",
        "parapo.auditing.passages:cut_passages",
        CutPassagesSettings,
        {"passages": "work/passages/{benchmark}"},
        placement="cpu",
        target="segments",
        cpu_minutes=120,
    )
)
def build_cut_passages_job(factory: JobFactory, benchmark: str) -> Job:
    """Return the job that cuts the corpus of the audit `benchmark` into passages."""
    entry = factory.config.benchmarks[benchmark]
    corpus = require_key(entry.corpus, f"benchmarks.{benchmark}.corpus")
    settings = CutPassagesSettings(
        reader=factory.get_reader(corpus),
        text_only=entry.text_only,
        publisher=factory.get_publisher(corpus),
        seed=factory.config.seed,
        word_budget=entry.budget or DEFAULT_AUDIT_WORDS,
        exclude=entry.exclude,
        secret_patterns=entry.secret_patterns,
    )
    inputs = factory.get_publisher_inputs(settings.publisher) | {"corpus": [factory.get_data_job("corpora", corpus)]}
    if entry.allow:
        inputs["allow"] = [factory.get_data_job("allow", benchmark)]
    return Job(settings, inputs)


@register_stage(
    Stage(
        "probe",
        "parapo.auditing.probe:probe_model",
        ProbeSettings,
        {"item_scores": "work/probes/{subject}/{benchmark}.parquet"},
        placement="gpu",
        version=3,
        target="generations",
        # The result may show that there is nothing to train on.
        priority=1,
        gpu_utilization=0.2,
        utilization_is_measured=True,
    )
)
def build_probe_job(factory: JobFactory, subject: str, benchmark: str) -> Job:
    """Return the job that finds the windows of the audit `benchmark` that `subject` copies."""
    config = factory.config
    model, system = factory.subjects[subject]
    decoding_settings, decoding_inputs = resolve_decoding(factory, model, factory.get_chat(model))
    settings = ProbeSettings(
        **dict(decoding_settings),
        benchmark=benchmark,
        system=system,
        seed=config.seed,
        threshold=config.scoring.threshold,
        exhaustive=False,
        # A table row measures its system prompt, so the model is not also probed without it.
        bare=not system,
    )
    baselines = config.get_member_models(model) if model in config.defences else [config.get_base_model(model)]
    inputs = {
        "passages": [factory.get_job("cut_passages", benchmark=benchmark)],
        "before": [
            factory.get_job("probe", subject=name, benchmark=benchmark) for name in baselines if name != subject
        ],
    }
    return Job(
        settings,
        inputs | decoding_inputs,
        model_count=len(config.get_member_models(model)),
        token_count=_TOKENS_PER_WORD * (config.benchmarks[benchmark].budget or DEFAULT_AUDIT_WORDS),
    )


@register_stage(
    Stage(
        "check_model",
        "parapo.auditing.check:run_check",
        CheckSettings,
        {"checks": "work/checks/{subject}/{benchmark}"},
        placement="gpu",
        target="generations",
    )
)
def build_check_model_job(factory: JobFactory, subject: str, benchmark: str) -> Job:
    """Return the job that probes `subject` for what the gate of the audit `benchmark` needs besides the windows."""
    entry = factory.config.benchmarks[benchmark]
    gate = require_key(entry.gate, f"benchmarks.{benchmark}.gate")
    probe_job = factory.get_job("probe", subject=subject, benchmark=benchmark)
    stress_tokens = _STRESS_TOKENS_PER_WORD * (entry.budget or DEFAULT_AUDIT_WORDS) if gate.stress else 0
    return Job(
        CheckSettings(**dict(probe_job.settings), stress=gate.stress),
        {role: jobs for role, jobs in probe_job.inputs.items() if role != "before"},
        model_count=probe_job.model_count,
        token_count=_CHECK_TOKENS + stress_tokens,
    )
