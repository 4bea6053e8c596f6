"""The job graph of a config, and the jobs that each target requests."""

from functools import cached_property

from parapo.config.schema import STAGE_TARGETS, Config
from parapo.errors import UserError
from parapo.workflow import names
from parapo.workflow.jobs import Job, collect_dependencies
from parapo.workflow.stages import STAGES
from parapo.workflow.stages.base import JobFactory


class Graph(JobFactory):
    """All jobs of one config. It builds them on request, and does not need Snakemake."""

    def __init__(self, config: Config) -> None:
        """Create the graph of `config`. Raises `UserError` if a table, example or report has a rule's name."""
        if reserved_names := STAGES.keys() & {*config.tables, *config.examples, *config.reports}:
            raise UserError(f"tables.{min(reserved_names)}: that name is taken by a rule. Choose another name.")
        super().__init__(config)

    @property
    def target_names(self) -> list[str]:
        """The names of all targets except `all`."""
        config = self.config
        target_names = [*STAGE_TARGETS, *config.tables, *config.examples, *config.reports, *self._row_targets]
        return list(dict.fromkeys(target_names))

    def get_target_jobs(self, name: str) -> list[Job]:
        """Return the jobs that the target `name` requests directly.

        `name` is `all` or one of `target_names`. A stage target requests that stage's jobs among those that the
        config's `build` key depends on.
        """
        config = self.config
        if name in config.tables:
            figure_jobs = [self.get_job("draw_figure", figure=name)] if config.tables[name].plot else []
            return [self.get_job("table", table=name), *figure_jobs]
        if name in config.examples:
            return [self.get_job("example_pairs", examples=name)]
        if name in config.reports:
            return [self.get_job("combine_tables", report=name)]
        if name in self._row_targets:
            return [self.get_job("table_row", **self._row_targets[name])]
        if name == "all" and config.build != ["fetch"]:
            return self._get_build_jobs()
        if name in ("all", "fetch"):
            return [job for job in collect_dependencies(self._get_build_jobs()) if job.stage.target == "fetch"]
        if name not in STAGE_TARGETS:
            raise UserError(f"There is no target {name!r}. `parapo plan` accepts: {', '.join(self.target_names)}.")
        roots = self._get_result_jobs() or self._get_declared_jobs()
        return [job for job in collect_dependencies(roots) if job.stage.target == name]

    @cached_property
    def _row_targets(self) -> dict[str, dict[str, str]]:
        """The wildcards of the `table_row` job of each target `<table>.<row>`."""
        return {
            f"{table_name}.{row_name}": {"table": table_name, "row": row_name}
            for table_name, table in self.config.tables.items()
            for row_name in names.name_table_rows(table.rows)
        }

    def _get_result_jobs(self) -> list[Job]:
        """Return the jobs of the tables, rows, example tables and reports in `build`."""
        return [job for name in self.config.build if name not in STAGE_TARGETS for job in self.get_target_jobs(name)]

    def _get_build_jobs(self) -> list[Job]:
        """Return the final jobs of everything in `build` except the target `fetch`."""
        config = self.config
        # The `report` job depends on every table and figure in `build`.
        jobs = [self.get_job("report")] if {*config.tables, *config.reports} & {*config.build} else []
        jobs += [job for job in self._get_result_jobs() if job.rule in ("example_pairs", "combine_tables")]
        for name in config.build:
            if name in STAGE_TARGETS and name != "fetch":
                jobs += self.get_target_jobs(name)
        return jobs or self._get_declared_jobs()

    def _get_declared_jobs(self) -> list[Job]:
        """Return the default jobs of a config whose `build` names no table or report.

        These are all pair sets and runs, except runs that only the `frontier` report shows, and runs on a split if
        the config has a pair set.
        """
        config = self.config
        if not (config.pairs or config.runs):
            raise UserError("Nothing to build: declare a table, or a pair set, which names the model to mine.")
        # The CP-Fuse and frontier runs are expensive, and a config may have them only because it extends the paper's.
        models_by_table = {name: {row.model for row in table.rows} for name, table in config.tables.items()}
        frontier_models = {
            model for name in config.reports.get("frontier", []) for model in models_by_table.pop(name, ())
        }
        frontier_runs = frontier_models.difference(*models_by_table.values()) & config.runs.keys()
        runs = {
            name: run
            for name, run in config.runs.items()
            if name not in frontier_runs and not (run.split and config.pairs)
        }
        unused_pair_sets = {config.runs[name].pairs for name in frontier_runs} - {run.pairs for run in runs.values()}
        pair_jobs = [
            self.get_pairs_job(name) if pair_set.data or pair_set.paraphraser else self.get_job("select", pairs=name)
            for name, pair_set in config.pairs.items()
            if name not in unused_pair_sets
        ]
        return [*pair_jobs, *(self.get_job("train", run=name) for name in runs)]
