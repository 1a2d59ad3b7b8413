"""The batch scripts: with stand-ins for Slurm's commands, and under a real Slurm of two nodes."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from hybrid3d.launch import MOST_RESTARTS
from hybrid3d.runs.folder import checkpoints
from tests import ROOT, tiny

SLURM = ROOT / "scripts/slurm"
BIN = Path(sys.executable).parent
ENV = {k: v for k, v in os.environ.items() if not re.match("SLURM|NCCL|TORCH_NCCL|HYBRID3D", k)}
ENV["PATH"] = f"{BIN}:{ENV['PATH']}:/usr/sbin"

# Slurm's commands for a job of one node. srun runs the real torchrun, unless RANKS says what the
# ranks do in its place.
COMMANDS = {
    "scontrol": """
        case "$1 $2" in
          "show job") echo "   Command=$SUBMITTED"; [ ! -e state ] || cat state ;;
          "show hostnames") echo localhost ;;
          *) echo "scontrol $*" ;;
        esac""",
    "srun": """
        echo "srun for $HYBRID3D_JOB"
        tell() { kill -"$1" $PPID; until [ -e run/STOP ]; do sleep 0.01; done; }
        obey() { mkdir -p run/global_step_1; rm run/STOP; }
        state() { echo "   JobState=$1 Reason=None PreemptTime=$2" > state; }
        [ -z "$RANKS" ] || { eval "$RANKS"; exit; }
        while [[ $1 = --* ]]; do shift; done
        SLURM_STEP_NUM_NODES=1 exec "$@" """,
}
REPORTER = """
import json, os, resource, sys, psutil
own = psutil.Process()
ports = [c.laddr for p in (own, own.parent()) for c in p.net_connections() if c.status == "LISTEN"]
seen = {"arguments": sys.argv[1:], "env": dict(os.environ), "ports": ports}
seen["locked"] = resource.getrlimit(resource.RLIMIT_MEMLOCK)
with open(f"rank{os.environ['RANK']}.json", "w") as file:
    json.dump(seen, file)
"""


def test_shell_scripts_pass_shellcheck():
    files = [ROOT / ".ci/run", *(p for p in (ROOT / "scripts").rglob("*") if p.is_file())]
    shell = re.compile(rb"#!.*\b(ba)?sh\b")
    scripts = [p for p in files if p.suffix in (".sh", ".sbatch") or shell.match(p.read_bytes())]
    assert {ROOT / ".ci/run", SLURM / "nccl.sh", SLURM / "nodes.sbatch"} <= set(scripts)
    subprocess.run(["shellcheck", "-x", *scripts], cwd=ROOT, env=ENV, check=True)


def test_the_two_batch_scripts_differ_only_in_their_nodes():
    one, many = (
        (SLURM / f"{n}.sbatch").read_text().splitlines()[2:] for n in ("one-node", "nodes")
    )
    differences = [pair for pair in zip(one, many, strict=True) if pair[0] != pair[1]]
    assert differences == [("#SBATCH --nodes=1", "#SBATCH --nodes=2")]


@pytest.fixture
def checkout(tmp_path):
    """A copy of the scripts and the package, whose ranks only report what they were given."""
    root = tmp_path / "a checkout"
    for part in "scripts/slurm", "hybrid3d":
        shutil.copytree(ROOT / part, root / part)
    (root / "hybrid3d/main_ppo.py").write_text(REPORTER)
    return root


@pytest.fixture
def batch(tmp_path, checkout, models, job):
    """batch(*arguments, **env) runs a spooled copy of one-node.sbatch, as Slurm would."""
    (tmp_path / "bin").mkdir()
    for name, text in COMMANDS.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    spooled = shutil.copy(SLURM / "one-node.sbatch", tmp_path / "slurm_script")
    given = ENV | {
        "PATH": f"{tmp_path}/bin:{ENV['PATH']}",
        "SUBMITTED": f"{checkout}/scripts/slurm/one-node.sbatch",
        "ENVIRONMENT": "BATCH",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_JOB_NODELIST": "localhost",
        "SLURM_GPUS_ON_NODE": "2",
        "SLURM_SUBMIT_DIR": str(tmp_path),
    }

    def run(*arguments, **env):
        command = [spooled, *job(models("qwen2")), *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=given | env, capture_output=True, text=True, timeout=300
        )

    return run


def test_ranks_get_the_arguments_as_text_and_the_users_settings(batch, tmp_path):
    text = """a  b 'c' "d" $HOME $$ ${trainer.project_name} $(id) `id` {e,f} * \\ & ;\nnext"""
    arguments = [f"trainer.experiment_name={json.dumps(text)}", "trainer.project_name=$local_rank"]
    done = batch(*arguments, NCCL_DEBUG="VERSION", NCCL_IB_HCA="")
    assert done.returncode == 0, done.stderr
    for rank in 0, 1:
        seen = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert seen["arguments"][-2:] == arguments
        assert seen["ports"] == []
        expected = {
            "WORLD_SIZE": "2",
            "NCCL_PROTO": None,
            "NCCL_IB_HCA": "",
            "NCCL_DEBUG": "VERSION",
            "TORCH_NCCL_HIGH_PRIORITY": "1",
            "TORCHELASTIC_MAX_RESTARTS": str(MOST_RESTARTS),
        }
        assert {name: seen["env"].get(name) for name in expected} == expected


def test_ranks_get_the_hard_limit_on_locked_memory_whatever_the_shell_had(batch, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, hard))
    try:
        done = batch()
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "rank0.json").read_text())["locked"] == [hard, hard]


def test_every_nccl_setting_yields_to_the_user():
    def after(env):
        command = ["bash", "-c", '. "$0"; env', SLURM / "nccl.sh"]
        lines = subprocess.check_output(command, env=env, text=True).splitlines()
        return dict(line.split("=", 1) for line in lines if re.match(r"\w*(NCCL|HYBRID3D)", line))

    own = dict.fromkeys(after({}), "mine")
    assert len(own) >= 2 and "NCCL_IB_HCA" not in own and after(own) == own


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["trainer.no_such_key=1"], {}, "no_such_key"),
        (["trainer.nnodes=2"], {}, "trainer.nnodes=2, but the job has 1"),
        (["actor_rollout_ref.rollout.tensor_model_parallel_size=4"], {}, "does not divide"),
        ([], {"SLURM_GPUS_ON_NODE": ""}, "has no GPUs"),
        ([], {"HYBRID3D_RANKS_PER_NODE": "all"}, "positive number"),
        ([], {"HYBRID3D_ROOT": "/nowhere"}, "set HYBRID3D_ROOT"),
        ([], {"SUBMITTED": "(null)"}, "set HYBRID3D_ROOT"),
    ],
)
def test_a_bad_job_is_refused_before_srun(batch, arguments, env, message):
    done = batch(*arguments, RANKS="true", **env)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("variable", ["HYBRID3D_ROOT", "SLURM_SUBMIT_DIR"])
def test_the_checkout_is_found_without_the_scripts_path(batch, checkout, variable):
    assert "srun" in batch(RANKS="true", SUBMITTED="(null)", **{variable: str(checkout)}).stdout


@pytest.mark.parametrize(
    ("ranks", "status", "requeued"),
    [
        pytest.param("tell USR1; obey", 0, True, id="time limit"),
        pytest.param("tell USR1", 0, False, id="finished anyway"),
        pytest.param("tell USR1; exit 3", 3, False, id="failed meanwhile"),
        pytest.param("tell USR1; rm run/STOP", 1, False, id="no progress"),
        pytest.param('touch "$HYBRID3D_REFUSED"; exec sleep 999', 2, False, id="bad input"),
        pytest.param("tell TERM; obey", 143, False, id="cancelled"),
        pytest.param("tell USR1; rm run/STOP; tell TERM; obey", 143, False, id="then cancelled"),
        pytest.param("state RUNNING None; exit 1", 1, False, id="failed"),
        pytest.param("state RUNNING 2030-01-01; exit 1", 0, True, id="preempted"),
        pytest.param("state RUNNING 2030-01-01", 0, False, id="preempted but finished"),
        pytest.param("state COMPLETING 2030-01-01; exit 1", 1, False, id="preempted and cancelled"),
        pytest.param("touch run/STOP; obey", 0, False, id="stopped by the user"),
        pytest.param("[ ! -e run/STOP ]", 0, False, id="an old request is dropped"),
    ],
)
def test_only_the_time_limit_and_preemption_requeue(batch, tmp_path, ranks, status, requeued):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/STOP").touch()
    done = batch(RANKS=ranks)
    assert (done.returncode, "scontrol requeue 7" in done.stdout) == (status, requeued), done.stderr
    assert not (tmp_path / "run/STOP").exists()


def test_a_requeued_job_keeps_its_name_and_other_runs_get_their_own(batch):
    first = batch(RANKS="true").stdout
    assert batch(RANKS="true", SLURM_RESTART_COUNT="1").stdout == first
    others = {"SLURM_JOB_ID": "8"}, {"ENVIRONMENT": ""}, {"ENVIRONMENT": ""}
    assert len({first, *(batch(RANKS="true", **env).stdout for env in others)}) == 4


@pytest.fixture
def cluster(tmp_path):
    """cluster(*command) runs one of Slurm's commands in tmp_path, and returns its output."""
    programs = "slurmctld", "slurmd", "munged", "ip"
    if os.getuid() or not all(shutil.which(name, path=ENV["PATH"]) for name in programs):
        pytest.skip("needs root, and the packages slurm-wlm, munge and iproute2")
    if subprocess.run(["unshare", "--net", "--pid", "--mount", "--fork", "true"]).returncode:
        pytest.skip("needs the right to make namespaces")

    def control(action, *command):
        command = [SLURM / "local-cluster.sh", action, tmp_path / "cluster", *command]
        env = ENV | {"HYBRID3D_RANKS_PER_NODE": "1", "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip()

    control("start")
    try:
        yield lambda *command: control("run", *command)
        daemons = processes_of(tmp_path / "cluster")
    finally:
        control("stop")
    assert daemons and not any(process.is_running() for process in daemons)


def processes_of(cluster):
    return psutil.Process(int((cluster / "init").read_text().split()[0])).children(recursive=True)


# Holds the run in a step for as long as the file `hold` exists, so that no race decides the test.
REWARD = """
import pathlib, time

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    here = pathlib.Path(__file__).parent
    while (here / "hold").exists():
        (here / "held").touch()
        time.sleep(0.05)
    return len(solution_str) % 3
"""


@pytest.mark.ranks
def test_two_nodes_save_requeue_restart_and_finish(cluster, models, job, tmp_path):
    run, log, hold, held = (tmp_path / name for name in ("run", "log", "hold", "held"))
    (tmp_path / "reward.py").write_text(REWARD)
    arguments = job(
        models("qwen2"),
        steps=3,
        custom_reward_function__path=tmp_path / "reward.py",
        trainer__resume_mode="disable",
        trainer__save_freq=100,
    )
    hold.touch()
    number = cluster("sbatch", "--parsable", "--output=log", SLURM / "nodes.sbatch", *arguments)

    def field(name):
        return re.search(rf"\b{name}=(\S+)", cluster("scontrol", "show", "job", number))[1]

    def until(happened):
        while True:
            ended = field("JobState") in ("COMPLETED", "FAILED", "CANCELLED")
            if happened():
                return
            assert not ended, log.read_text()
            time.sleep(0.2)

    until(held.exists)
    cluster("scancel", "--signal=USR1", "--batch", number)
    until((run / "STOP").exists)
    hold.unlink()
    until(lambda: field("Restarts") == "1")
    assert [*checkpoints(run)] == [1]

    held.unlink()
    hold.touch()
    until(held.exists)
    rank = next(
        process
        for process in processes_of(tmp_path / "cluster")
        if "hybrid3d.main_ppo" in process.cmdline() and process.environ().get("RANK") == "1"
    )
    assert rank.environ()["SLURMD_NODENAME"] == "node2"
    rank.send_signal(signal.SIGKILL)
    hold.unlink()

    until(lambda: field("JobState") == "COMPLETED")
    assert field("Restarts") == "1"
    assert [row["step"] for row in tiny.read_lines(run / "metrics.jsonl")] == [1, 2, 3]
    assert [*checkpoints(run)] == [1, 3]  # a fresh start would have moved the first aside
    assert not (run / "STOP").exists()


@pytest.mark.ranks
def test_two_nodes_refuse_a_bad_row_once(cluster, models, job, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "fine"}\n{"question": 1}\n')
    with pytest.raises(subprocess.CalledProcessError) as failure:
        cluster("sbatch", "--wait", "--output=log", SLURM / "nodes.sbatch", *job(models("qwen2")))
    log = (tmp_path / "log").read_text()
    assert failure.value.returncode == 2, log
    assert log.count("prompts.jsonl, line 2") == 1 and "Traceback" not in log, log
