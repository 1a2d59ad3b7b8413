"""The scripts in benchmarks/ run. Their figures are not tested."""

import json
import subprocess
import sys

import pytest

from tests import ROOT


@pytest.mark.ranks
def test_the_batch_benchmark_runs_on_two_ranks():
    command = sys.executable, "-m", "benchmarks.batch", "--ranks=2", "--tokens=1e4"
    result = json.loads(subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1])
    assert result.keys() >= {"peak_mib", "planned_mib", "cpu_seconds", "timed_share"}
    assert (result["ranks"], result["tokens"]) == (2, 10_000)
