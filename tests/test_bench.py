"""The speed benchmark in benchmarks/speed."""

import os
import re
import subprocess
import sys
import time

import pytest
import torch
from parapo.workflow.tasks import ALLOCATOR_VARIABLES
from support import ROOT


def test_the_benchmark_runs_on_random_weights_and_its_baselines_agree():
    stages = ["segment", "scan", "dpo", "token_klr", "creativity"]
    command = [sys.executable, ROOT / "benchmarks/speed", "--models", "tiny", "--sizes", "small", "--stages", *stages]
    command += ["--peak-seconds", "0"]
    process = subprocess.run(command, env=os.environ | ALLOCATOR_VARIABLES, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("| small |") == 7
    assert "not run" not in process.stdout


def test_a_profile_counts_nested_operators_once(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/speed")
    from operator_profile import profile_by_category

    matrix = torch.ones(512, 512)

    def time_linear():
        start_time = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix, matrix[0])
        return time.perf_counter() - start_time

    percentages = dict(re.findall(r"(\w[\w ]*) (-?\d+)%", profile_by_category(time_linear)))
    assert {"matrix products", "outside torch"} <= percentages.keys()
    assert min(map(int, percentages.values())) >= 0


def test_a_baseline_is_timed_at_the_largest_batch_size_that_fits(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/speed")
    from cases import time_largest_batch

    def build_baseline(max_batch_size):
        def run_batch(batch_size):
            if batch_size > max_batch_size:
                raise torch.OutOfMemoryError
            return batch_size

        return run_batch

    assert time_largest_batch(build_baseline(5), 16)[1] == 4
    with pytest.raises(torch.OutOfMemoryError):
        time_largest_batch(build_baseline(0), 2)
