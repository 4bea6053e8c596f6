"""The run_programs stage: run each generated program with its tests in the sandbox."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from parapo import sandbox, services
from parapo.artifacts.resume import map_resumable
from parapo.artifacts.rows.evaluation import ExecutionRow
from parapo.artifacts.task import Task
from parapo.evaluation.assessors import write_assessment
from parapo.evaluation.protocols import OutputRow
from parapo.evaluation.protocols.programs import build_program
from parapo.stage_settings.evaluation import ProgramSettings

MAX_THREADS = 4
"""The maximum number of concurrent programs. Each may use `sandbox.MEMORY_BYTES` of memory."""


def run_programs(task: Task[ProgramSettings]) -> None:
    """Write whether each output passes its item's tests. Without a working sandbox, no program is run."""

    def run_chunk(rows: list[OutputRow]) -> list[ExecutionRow]:
        """Run the program of each of `rows` in the sandbox, in parallel, and return the outcomes in order."""
        programs = [build_program(task.settings.kind, row) for row in rows]
        with ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
            outcomes = list(pool.map(sandbox.run_program, programs))
        return [
            ExecutionRow(benchmark=row["benchmark"], id=row["id"], passed=outcome.passed, outcome=str(outcome))
            for row, outcome in zip(rows, outcomes, strict=True)
        ]

    def assess_outputs(rows: list[OutputRow]) -> Iterator[ExecutionRow]:
        """Iterate over the execution results of `rows`. Raises `ServiceUnavailable` if the sandbox cannot run."""
        if reason := sandbox.get_unavailable_reason():
            raise services.ServiceUnavailable(reason)
        return map_resumable(task, rows, run_chunk, ExecutionRow, chunk_size=64, unit="programs", total=len(rows))

    write_assessment(task, ExecutionRow, assess_outputs)
