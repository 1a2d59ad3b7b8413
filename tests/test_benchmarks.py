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


@pytest.mark.ranks
def test_the_endpoint_benchmark_times_the_server_with_and_without_its_clients():
    command = sys.executable, "-m", "benchmarks.endpoints", "--episodes=2", "--apis=responses"
    result = json.loads(subprocess.check_output(command, cwd=ROOT, text=True))["ms_per_turn"]
    assert result["tool_agent"] > 0 and result["responses"].keys() == {"server", "server and SDK"}


@pytest.mark.ranks
def test_the_activation_benchmark_runs_on_two_ranks(tmp_path):
    command = sys.executable, "-m", "benchmarks.activations", tmp_path, "--cp=2", "--model=tiny"
    command += "data.max_prompt_length=1024", "data.max_response_length=16"
    result = json.loads(subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1])
    assert result["cp"] == 2 and result["activations_gib"]["measured"] > 0
