"""Which jobs would run, according to `snakemake --summary`. No other code decides whether an output is up to date."""

import csv
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path

from parapo.commands.snakemake import complete_arguments
from parapo.config.load import get_search_path, load_config
from parapo.errors import UserError, suggest_name
from parapo.workflow import scratch
from parapo.workflow.graph import Graph
from parapo.workflow.jobs import Job, collect_dependencies
from parapo.workflow.stages import STAGES

RunReasons = dict[Job, str | None]
"""Why each job would run, or None for a job that is up to date."""
_REASONS_BY_STATUS = {
    "missing": "output missing",
    "params changed": "settings or files changed",
    "set of input files changed": "input set changed",
    "updated input files": "input is newer",
}


@contextmanager
def open_workflow_status(
    targets: Sequence[str], config_paths: Sequence[Path], directory: Path
) -> Iterator[tuple[Graph, RunReasons]]:
    """Enter `directory`, and yield its graph and the run reasons of all jobs that `targets` depend on.

    A target is `all` (the default), one of the graph's `target_names`, or a rule name.
    """
    config_paths = [path.absolute() for path in config_paths]
    directory = directory.absolute()
    graph = Graph(load_config(config_paths, search_path=get_search_path(directory)))
    scratch.set_cache_directories(graph.config.site)
    directory.mkdir(parents=True, exist_ok=True)
    arguments: list[str] = []
    root_jobs: list[Job] = []
    with chdir(directory):
        for target in targets or ["all"]:
            if target == "all" or target in graph.target_names:
                arguments.append(target)
                root_jobs += graph.get_target_jobs(target)
            else:
                # Snakemake refuses a rule with wildcards as a target, so it is given the rule's output files.
                rule_jobs = _find_rule_jobs(graph, target)
                arguments += [job.outputs[0] for job in rule_jobs]
                root_jobs += rule_jobs
    arguments += ["--directory", str(directory), "--summary", "--cores", "1"]
    if config_paths:
        arguments += ["--configfile", *map(str, config_paths)]
    summary = _read_summary(arguments)
    with chdir(directory):
        jobs = collect_dependencies(root_jobs)
        yield graph, {job: _get_run_reason([summary[path] for path in job.outputs]) for job in jobs}


def _find_rule_jobs(graph: Graph, rule: str) -> list[Job]:
    """Return the jobs of `rule` that the config's `build` list needs, or if there are none, that any target needs."""
    if rule not in STAGES:
        raise UserError(f"There is no target {rule!r}. {suggest_name(rule, ['all', *graph.target_names, *STAGES])}")
    for targets in (["all"], graph.target_names):
        jobs = collect_dependencies(job for target in targets for job in graph.get_target_jobs(target))
        if rule_jobs := [job for job in jobs if job.rule == rule]:
            return rule_jobs
    raise UserError(f"The config has no job of the rule {rule!r}. `parapo plan` lists the rules that it uses.")


def _read_summary(arguments: Sequence[str]) -> dict[str, dict[str, str]]:
    """Run Snakemake with `arguments`, which include `--summary`, and return its rows by output path."""
    # Snakemake's SLURM plugin queries the scheduler on import, and waits 9 seconds if the scheduler is down.
    environment = os.environ | {"SLURM_CONF": os.devnull}
    command = [sys.executable, "-m", "snakemake", *complete_arguments(arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise UserError(process.stderr.rpartition("Error: ")[2].strip())
    lines = [line for line in process.stdout.splitlines() if "\t" in line]
    return {row["output_file"]: row for row in csv.DictReader(lines, delimiter="\t")}


def _get_run_reason(summary_rows: list[dict[str, str]]) -> str | None:
    """Return why a job would run, from the summary row of each of its outputs, or None if it is up to date."""
    if summary_rows[0]["plan"] != "update pending":
        return None
    reasons = (_REASONS_BY_STATUS[row["status"]] for row in summary_rows if row["status"] in _REASONS_BY_STATUS)
    return next(reasons, "input will be rebuilt, or run was interrupted")
