"""The scripts in benchmarks/ run. Their figures are not tested."""

import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.interfaces import floor_seconds
from hybrid3d.commands.bench.workloads import Workload
from hybrid3d.parallel_state.cluster import CARDS
from tests import ROOT, tiny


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


@pytest.mark.ranks
def test_the_interface_benchmark_times_all_three(tmp_path):
    command = sys.executable, "-m", "benchmarks.interfaces", tmp_path, "tiny"
    result = json.loads(subprocess.check_output(command, cwd=ROOT, text=True))
    for interface in "train", "eval", "session":
        assert 0 < result[interface]["generate_s"] < result[interface]["command_s"]
    (step,) = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert step["response_length/mean"] * 6 == pytest.approx(result["response_tokens"])


def test_the_floor_of_generation_is_the_time_to_read_each_passs_cache_and_weights():
    """Qwen3-1.7B has 28 layers of 8 KV heads of 128, and 1.72 billion weights."""
    workload = Workload("qwen3-1.7b", prompts=1, samples=2, prompt_tokens=100)
    card = CARDS["h100"]._replace(flops=float("inf"), bandwidth=1 / 0.9)
    cached_tokens = sum(100 + 2 * n for n in range(1, 3000)) + sum(range(3100, 5100))
    read = cached_tokens * 28 * 8 * 128 * 2 * 2 + 4999 * 1.72e9 * 2
    found = floor_seconds(workload, np.array([[3000, 5000]]), card)
    assert found == pytest.approx(read, rel=1e-3)
