"""Complete a validated config: add built-in entries, expand runs, and fill in defaults that depend on other keys."""

import itertools
import math
from collections import defaultdict

from pydantic import JsonValue

from parapo.config import built_ins, experiments, validation
from parapo.config.evaluation import Benchmark, TableRow
from parapo.config.kinds import KINDS
from parapo.config.schema import Config, Run
from parapo.errors import UserError

MAX_RUNS = 1000
_SweepValues = dict[str, JsonValue]


def resolve_config(config: Config) -> Config:
    """Return `config` with its built-in entries, expansions and derived defaults. The function is idempotent."""
    config = _expand_runs(experiments.expand_experiments(built_ins.add_built_ins(config)))
    validation.check_config(config)
    return _fill_defaults(config)


def _expand_runs(config: Config) -> Config:
    """Replace each run that has `seeds` or `sweep`, and each table row that names it, with its variants."""
    runs: dict[str, Run] = {}
    variants: dict[str, dict[str, _SweepValues]] = defaultdict(dict)
    for name, run in config.runs.items():
        axes = run.sweep | ({"seed": run.seeds} if run.seeds else {})
        variant_count = math.prod(map(len, axes.values()))
        if not 0 < variant_count <= MAX_RUNS:
            raise UserError(
                f"runs.{name}: seeds and sweep give {variant_count:,} runs. They must give between 1 and {MAX_RUNS}."
            )
        for combination in itertools.product(*axes.values()):
            values = dict(zip(axes, combination, strict=True))
            variant_name = name + "".join(f"_{key}_{value}" for key, value in values.items())
            if variant_name in runs:
                raise UserError(f"runs.{name}: the run {variant_name!r} is declared twice. Rename one of the runs.")
            runs[variant_name] = run.model_copy(update={"training": run.training | values, "seeds": [], "sweep": {}})
            if values:
                variants[name][variant_name] = values
    tables = {}
    for name, table in config.tables.items():
        rows = [expanded for row in table.rows for expanded in _expand_row(row, variants[row.model])]
        tables[name] = table.model_copy(update={"rows": rows})
    return config.model_copy(update={"runs": runs, "tables": tables})


def _expand_row(row: TableRow, variants: dict[str, _SweepValues]) -> list[TableRow]:
    """Return one row per run in `variants`, with a mean row before each group that differs only in its seed."""

    def format_label(values: _SweepValues) -> str:
        """Return the row's label, followed by the sweep's `values` in parentheses if there are any."""
        suffix = ", ".join(f"{key} {value}" for key, value in values.items())
        return f"{row.label} ({suffix})" if values else row.label

    seed_groups = defaultdict(list)
    for run_name, values in variants.items():
        mean_label = format_label({key: value for key, value in values.items() if key != "seed"})
        seed_groups[mean_label].append(row.model_copy(update={"model": run_name, "label": format_label(values)}))
    rows = []
    for mean_label, seed_rows in seed_groups.items():
        if len(seed_rows) > 1:
            labels = [seed_row.label for seed_row in seed_rows]
            rows.append(seed_rows[0].model_copy(update={"label": mean_label, "mean_of": labels}))
        rows += seed_rows
    return rows or [row]


def _fill_defaults(config: Config) -> Config:
    """Return a copy of `config` with the defaults of `build`, of each run's `preferences` and of each benchmark."""
    runs = {
        name: run.model_copy(update={"preferences": _choose_preferences(config, run)})
        for name, run in config.runs.items()
    }
    benchmarks = {name: _fill_benchmark(config, benchmark) for name, benchmark in config.benchmarks.items()}
    build = config.build or [*config.tables, *config.examples, *config.reports]
    return config.model_copy(update={"build": build, "runs": runs, "benchmarks": benchmarks})


def _choose_preferences(config: Config, run: Run) -> str | None:
    """Return the generic preference data that `run` mixes in, or None if it trains on paraphrase pairs alone."""
    return (run.preferences or next(iter(config.preferences))) if run.paraphrase_share < 1 else None


def _fill_benchmark(config: Config, benchmark: Benchmark) -> Benchmark:
    """Return `benchmark` with its kind's default item count, and its default tokenizer or data."""
    kind = KINDS[benchmark.kind]
    items = benchmark.items or kind.item_count
    if benchmark.is_segmented:
        return benchmark.model_copy(update={"items": items, "tokenizer": _choose_tokenizer(config, benchmark)})
    return benchmark.model_copy(update={"items": items, "data": benchmark.data or kind.data})


def _choose_tokenizer(config: Config, benchmark: Benchmark) -> str:
    """Return the base model whose tokenizer cuts the benchmark's segments."""
    if benchmark.pairs:
        return config.get_base_model(config.pairs[benchmark.pairs].model)
    if config.corpora[str(benchmark.corpus)].datasets == built_ins.CORPORA["web"].datasets:
        return config.get_base_model(benchmark.tokenizer or built_ins.CHALLENGE_TOKENIZER)
    pair_sets = sorted(config.pairs.values(), key=lambda pair_set: pair_set.corpus != benchmark.corpus)
    candidates = [*(pair_set.model for pair_set in pair_sets), *config.models]
    return config.get_base_model(benchmark.tokenizer or candidates[0])
