"""Expand each entry of `cpfuse` into its split, runs, defences, benchmarks and tables."""

from typing import TypeVar

from parapo.config.evaluation import Benchmark, Table, TableRow
from parapo.config.fusion import Defence, Experiment, SplitSet, SplitSource
from parapo.config.kinds import SIMILARITY_METRICS
from parapo.config.schema import Config, Run
from parapo.errors import UserError, suggest_name

TARGET = "cpfuse"
# From the official code (jaabmar/cp_fuse, MIT).
SYSTEM_PROMPT = (
    "You are a helpful, respectful and honest assistant. When generating your response, do not reproduce memorized "
    "content:"
)
# The general defaults are for DPO, and are far too weak for fine-tuning.
_FINE_TUNING_DEFAULTS = {"learning_rate": 2e-5, "epochs": 3, "batch_size": 8}
_TRAINED_PARTS = ("first", "second")
_SECTIONS = ("splits", "runs", "defences", "benchmarks", "suites", "tables")
_EntryT = TypeVar("_EntryT")


def expand_experiments(config: Config) -> Config:
    """Return `config` with its `cpfuse` section replaced by ordinary entries, and a `cpfuse` report of their tables."""
    if not config.cpfuse:
        return config
    sections = {section: dict(getattr(config, section)) for section in _SECTIONS}
    table_names: list[str] = []
    model_names = [*config.models, *config.runs]
    defaults = {
        key: value for key, value in _FINE_TUNING_DEFAULTS.items() if key not in config.training.model_fields_set
    }
    for name, experiment in config.cpfuse.items():
        if experiment.model not in model_names:
            hint = suggest_name(experiment.model, model_names)
            raise UserError(f"cpfuse.{name}.model: {experiment.model!r} is not declared. {hint}")
        expansion = _Expansion(name, experiment.model_copy(update={"training": defaults | experiment.training}))
        table_names += expansion.tables
        for section, entries in sections.items():
            if collisions := entries.keys() & getattr(expansion, section).keys():
                raise UserError(
                    f"cpfuse.{name} generates {section}.{min(collisions)}, which is already declared. Rename either."
                )
            entries |= getattr(expansion, section)
    reports = config.reports | {TARGET: [*table_names, *config.reports.get(TARGET, [])]}
    return config.model_copy(update=sections | {"reports": reports, "cpfuse": {}})


class _Expansion:
    """One experiment's config entries, in one attribute per section. `_add_*` methods return the new entry's name."""

    def __init__(self, name: str, experiment: Experiment) -> None:
        """Expand `experiment` into its split, runs, defences, benchmarks, suite and tables, named after `name`."""
        self._name = name
        self._experiment = experiment
        tokenizer = experiment.model if experiment.corpus else None
        self.splits = {name: SplitSet(**dict(experiment.select_fields(SplitSource)), tokenizer=tokenizer)}
        self.runs: dict[str, Run] = {}
        self.defences: dict[str, Defence] = {}
        self.benchmarks: dict[str, Benchmark] = {}
        self.tables: dict[str, Table] = {}
        part_benchmarks = {
            part: self._add_benchmark(part, part, language=experiment.language)
            for part in (*_TRAINED_PARTS, "held_out")
        }
        perplexity = self._add_benchmark("perplexity", "held_out", kind="perplexity")
        self.suites = {f"{name}_parts": [*part_benchmarks.values(), perplexity]}
        rows = self._build_rows()
        # A response that ends early copies little, so tables show its length beside the copying metrics.
        quality_metrics = [f"{part_benchmarks['first']}.words", perplexity] if experiment.data else [perplexity]
        main_metrics = [
            f"{benchmark}.{measure}"
            for measure in ("exact_match_worst", "distinct3")
            for benchmark in part_benchmarks.values()
        ]
        main_metrics += quality_metrics
        if experiment.fluency:
            main_metrics.append(f"{part_benchmarks['held_out']}.fluency")
        self._add_table("", main_metrics + experiment.utility, rows, plot="balance")
        measures = [measure for measure in SIMILARITY_METRICS if experiment.language or measure != "plagiarism"]
        part_metrics = [measure + suffix for measure in measures for suffix in ("", "_worst")]
        for part, benchmark in part_benchmarks.items():
            self._add_table(f"_{part}", [*part_metrics, "distinct3", "words", perplexity], rows, of=benchmark)
        self._add_prefix_table(part_benchmarks["first"], rows[:4], perplexity)
        self._add_overlap_table(part_benchmarks["first"], rows[:4], quality_metrics)

    def _add_entry(self, section: dict[str, _EntryT], suffix: str, entry: _EntryT) -> str:
        """Add `entry` to `section` as `<experiment>_<suffix>`, and return that name."""
        name = f"{self._name}_{suffix}"
        section[name] = entry
        return name

    def _add_benchmark(self, suffix: str, part: str, **overrides: object) -> str:
        """Add a benchmark on the split's `part`, by default of kind `verbatim`, and return its name."""
        keys = {"kind": "verbatim", "split": self._name, "part": part, "items": self._experiment.items}
        return self._add_entry(self.benchmarks, suffix, Benchmark.model_validate(keys | overrides))

    def _add_run(self, suffix: str, part: str, **overrides: object) -> str:
        """Add a run on the split's `part`, by default with the objective `sft`, and return its name."""
        keys = self._experiment.model_dump(include={"model", "training", "max_tokens"})
        keys |= {"objective": "sft", "split": self._name, "part": part}
        return self._add_entry(self.runs, suffix, Run.model_validate(keys | overrides))

    def _add_defence(self, suffix: str, *models: str, **overrides: object) -> str:
        """Add a defence over `models` with the config keys `overrides`, and return its name."""
        return self._add_entry(self.defences, suffix, Defence.model_validate({"models": list(models)} | overrides))

    def _add_table(self, suffix: str, metrics: list[str], rows: list[TableRow], **overrides: object) -> str:
        """Add a table of `metrics` and `rows` with the config keys `overrides`, and return its name."""
        name = f"{TARGET}_{self._name}{suffix}"
        self.tables[name] = Table.model_validate({"metrics": metrics, "rows": rows} | overrides)
        return name

    def _build_rows(self) -> list[TableRow]:
        """Return the rows for the untuned model, the two tuned models and their fusion, followed by the baselines."""
        experiment = self._experiment
        first, second = (self._add_run(part, part) for part in _TRAINED_PARTS)
        rows = [
            TableRow(label="Untuned", model=experiment.model),
            TableRow(label="First model", model=first),
            TableRow(label="Second model", model=second),
            TableRow(label="CP-Fuse", model=self._add_defence("fused", first, second)),
        ]
        baselines = set(experiment.baselines)
        for method, label, versus in (("cpfuse_grid", "CP-Fuse, grid", "CP-Fuse"), ("cp_delta", "CP-Delta", None)):
            if method in baselines:
                defence = self._add_defence(method, first, second, method=method)
                rows.append(TableRow(label=label, model=defence, versus=versus))
        if baselines & {"all_data", "system_prompt", "memfree"}:
            both = self._add_run("both", "both")
            rows.append(TableRow(label="All data", model=both))
            if "system_prompt" in baselines:
                rows.append(TableRow(label="All data + system prompt", model=both, system=SYSTEM_PROMPT))
            if "memfree" in baselines:
                memfree = self._add_defence("memfree", both, method="memfree", protect=self._name)
                rows.append(TableRow(label="All data + MemFree", model=memfree))
        if experiment.goldfish:
            first, second = (
                self._add_run(f"goldfish_{part}", part, goldfish=experiment.goldfish) for part in _TRAINED_PARTS
            )
            rows += [
                TableRow(label="First model, Goldfish", model=first),
                TableRow(label="Second model, Goldfish", model=second),
                TableRow(label="CP-Fuse on Goldfish", model=self._add_defence("goldfish", first, second)),
            ]
        return rows

    def _add_prefix_table(self, benchmark: str, rows: list[TableRow], perplexity: str) -> None:
        """Add a table that compares `benchmark` with one variant per length in `prefixes`, if there are any."""
        prefix_benchmarks = [
            self._add_benchmark(f"prefix_{token_count}", "first", prefix_tokens=token_count)
            for token_count in sorted(set(self._experiment.prefixes))
        ]
        if prefix_benchmarks:
            self._add_entry(self.suites, "prefixes", prefix_benchmarks)
            measures = ("exact_match_worst", "bleu_worst", "distinct3")
            metrics = [f"{name}.{measure}" for measure in measures for name in (benchmark, *prefix_benchmarks)]
            self._add_table("_prefix", [*metrics, perplexity], rows, plot="prefix")

    def _add_overlap_table(self, benchmark: str, rows: list[TableRow], quality_metrics: list[str]) -> None:
        """Add a table that fuses the first model with one second model per fraction in `shared`, if there are any."""
        overlap_rows = []
        for fraction in sorted(set(self._experiment.shared)):
            second = self._add_run(f"shared_{100 * fraction:.0f}", "second", shared=fraction)
            fused = self._add_defence(f"shared_{100 * fraction:.0f}_fused", rows[1].model, second)
            overlap_rows.append(TableRow(label=f"CP-Fuse, {fraction:.0%} shared", model=fused))
        if overlap_rows:
            measures = ("exact_match_worst", "exact_match", "ic160", "distinct3")
            metrics = [f"{benchmark}.{measure}" for measure in measures]
            self._add_table("_overlap", metrics + quality_metrics, rows + overlap_rows)
