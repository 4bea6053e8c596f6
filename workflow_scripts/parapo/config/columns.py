"""Resolve the metric names in a table to benchmarks and their measures."""

from parapo.config.evaluation import Table
from parapo.config.kinds import KINDS, Measure
from parapo.config.schema import REPETITION_METRIC, Config
from parapo.errors import UserError, suggest_name


def resolve_metric(config: Config, metric: str, table: Table) -> list[tuple[str, str]]:
    """Return the (benchmark, measure) names whose mean is the column `metric` of `table`."""
    if table.of and metric in KINDS[config.benchmarks[table.of].kind].measures:
        metric = f"{table.of}.{metric}"
    if metric == REPETITION_METRIC:
        return [(_choose_repetition_benchmark(config, table), REPETITION_METRIC)]
    known_names = [*config.benchmarks, *config.averages]
    name, measure = (metric, None) if metric in known_names or "." not in metric else metric.rsplit(".", 1)
    if name == "heldout" and name not in known_names:
        raise UserError("heldout needs exactly one mined corpus with a `held_out` part. Set `held_out` on the corpus.")
    if name not in known_names:
        raise UserError(f"{name!r} is not declared. {suggest_name(name, [*known_names, REPETITION_METRIC])}")
    parts = []
    for benchmark in config.averages.get(name, [name]):
        measures = KINDS[config.benchmarks[benchmark].kind].measures
        if measure is not None and measure not in measures:
            raise UserError(f"{benchmark} has no measure {measure!r}. {suggest_name(measure, measures)}")
        if measure and measure.startswith("plagiarism") and not config.benchmarks[benchmark].language:
            raise UserError(f"{measure} needs a `language` on the benchmark {benchmark}.")
        parts.append((benchmark, measure or next(iter(measures))))
    if len({get_measure(config, *part).aggregation.replace("percent", "rate") for part in parts}) > 1:
        raise UserError(
            f"{metric} would average metrics of different kinds, such as a rate and a perplexity. List them separately."
        )
    return parts


def get_measure(config: Config, benchmark: str, name: str) -> Measure:
    """Return the measure `name` of the benchmark's kind."""
    return KINDS[config.benchmarks[benchmark].kind].measures[name]


def _choose_repetition_benchmark(config: Config, table: Table) -> str:
    """Return the table's first benchmark that continues passages, preferring one whose text training did not see."""
    candidates = [
        name
        for name in table.metrics
        if name in config.benchmarks and KINDS[config.benchmarks[name].kind].measures_repetition
    ]
    if not candidates:
        raise UserError(f"{REPETITION_METRIC} is measured on an extraction benchmark. Add one to `metrics`.")
    return min(candidates, key=lambda name: bool(config.benchmarks[name].pairs))
