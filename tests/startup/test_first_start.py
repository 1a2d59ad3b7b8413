"""The first start on a user's machines: drivers, the Hub, WandB, limits and two hosts."""

import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import torch

from hybrid3d.cli import main
from hybrid3d.runs.folder import checkpoints
from tests import gpus, ranks
from tests.checkpoints import assert_same_end

slow = pytest.mark.ranks
PLAIN = {
    k: v for k, v in os.environ.items() if not k.startswith(("VLLM", "HUMMING", "HF_", "GLOO"))
}
PREPARE = (
    "from hybrid3d.parallel_state.environment import *; prepare_environment(Place(0, {}, 0, 8))"
)


def python(code, env=PLAIN, **options):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=env, capture_output=True, text=True, **options)


@slow
def test_vllm_is_started_without_anything_that_needs_nvcc():
    pytest.importorskip("humming")
    code = f"""{PREPARE.format(8)}
import humming.ops.utils, humming.utils.nvrtc, psutil, vllm.envs as envs
print(envs.VLLM_USE_FLASHINFER_SAMPLER, envs.VLLM_USE_DEEP_GEMM, psutil.Process().children())"""
    assert python(code).stdout.splitlines()[-1] == "False False []"


@pytest.mark.parametrize(("hard", "said"), [(4096, "(4096, 4096)"), (1024, "ulimit -Hn")])
def test_512_ranks_raise_the_limit_on_open_files_or_say_so(hard, said):
    done = python(
        f"{PREPARE.format(512)}; print(resource.getrlimit(resource.RLIMIT_NOFILE))",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard)),
    )
    assert said in done.stdout + done.stderr


def test_a_rank_raises_its_limit_on_locked_memory():
    done = python(
        f"{PREPARE.format(8)}; print(resource.getrlimit(resource.RLIMIT_MEMLOCK))",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 65536)),
    )
    assert done.stdout == "(65536, 65536)\n"


def showing_the_queues(rank):
    """End the rank where it would start CUDA, which reads the variable once."""

    def show(*_):
        print(f"queues: {os.environ.get('CUDA_DEVICE_MAX_CONNECTIONS')}")
        sys.exit(0)

    from hybrid3d.startup import rank as starting

    starting.choose_device = show


@slow
@pytest.mark.parametrize(
    ("layout", "env", "queues"),
    [
        ({"tp": 2}, {}, "1"),
        ({}, {}, "None"),
        ({"tp": 2, "actor__strategy": "fsdp2"}, {}, "None"),
        ({"tp": 2}, {"HYBRID3D_TP_CONNECTIONS": ""}, "None"),
        ({"tp": 2}, {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}, "8"),
    ],
)
def test_megatrons_tp_gets_one_queue_to_the_gpu_without_slurm(layout, env, queues, models, job):
    run = ranks.Launched(2, job(models("llama"), **layout), showing_the_queues, **env)
    assert f"queues: {queues}\n" in run.succeeds()


def with_an_old_driver(rank):
    gpus.install(pytest.MonkeyPatch(), [gpus.H100], driver="535.104.05")


@slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_gpus_that_torch_cannot_use_are_refused_unless_the_cpu_is_asked_for(models, job):
    overrides = job(models("llama"), steps=1)
    run = ranks.Launched(1, [*overrides, "trainer.device=cuda"])
    assert run.statuses() == [2] and "trainer.device=cuda, but" in run.output()
    run = ranks.Launched(1, overrides, with_an_old_driver)
    assert run.statuses() == [2] and "driver is 535.104.05" in run.output()
    run = ranks.Launched(1, [*overrides, "trainer.device=cpu"], with_an_old_driver)
    assert "1 on CPU" in run.succeeds()


@slow
def test_a_missing_wandb_key_is_found_before_the_models_load(models, job, tmp_path):
    homes = dict.fromkeys(["HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"], str(tmp_path))
    env = {"WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_ERROR_REPORTING": "false", **homes}
    run = ranks.Launched(1, job(models("llama"), trainer__logger="wandb"), **env)
    assert run.statuses() == [2] and "WANDB_API_KEY" in run.output()
    assert "loading the models" not in run.output()


def test_control_characters_in_a_key_or_option_do_not_reach_the_terminal(capsys):
    for arguments in ["plan", "data.\x1b[2J=1"], ["export", "a", "b", "\x1b[2J"]:
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
        said = capsys.readouterr().err
        assert "\x1b" not in said and "\\x1b[2J" in said


def connections_before_the_cache_is_sized(world, overrides):
    import torch.distributed as dist

    from hybrid3d.rollout.vllm.engine import Engine

    links, early, exchange, size = set(), set(), dist.batch_isend_irecv, Engine.cache_bytes
    dist.batch_isend_irecv = lambda ops: links.update((o.op, o.peer) for o in ops) or exchange(ops)
    Engine.cache_bytes = lambda *given: early.update(links) or size(*given)
    with ranks.trainer_for(world, overrides):
        return len(early), len(links)


@slow
def test_every_link_of_the_switch_is_used_before_the_cache_takes_the_memory(models, job):
    found = ranks.run(4, connections_before_the_cache_is_sized, job(models("llama"), tp=4))
    assert found == [(6, 6)] * 4


@pytest.fixture
def hub(models):
    """A Hub on loopback, which has a/tiny, refuses a/gated and never answers for a/silent."""
    files = {path.name: path.read_bytes() for path in models("llama").iterdir()}
    asked, ended, commit = [], threading.Event(), "c0" * 20

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.command, path := self.path.partition("?")[0]))
            status, headers = 200, {"X-Repo-Commit": commit}
            if "silent" in path:
                return ended.wait()
            if "gated" in path:
                status, body = 403, b""
                headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Ask the authors."}
            elif "/tree/" in path:
                listing = [
                    {"type": "file", "path": n, "size": len(b), "oid": "0"}
                    for n, b in files.items()
                ]
                body = json.dumps(listing).encode()
            elif "/api/" in path:
                body = json.dumps({"id": "a/tiny", "sha": commit}).encode()
            else:
                body = files.get(Path(path).name, b"")
            self.send_response(status)
            sums = {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for header in (headers | sums).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield PLAIN | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}, asked
    ended.set()
    server.shutdown()


FIND = """
import os
from hybrid3d.models import hub
from hybrid3d.parallel_state.environment import find_place
hub.TIMEOUT_S = 1
if os.environ.get("RANK") == "2":  # the other nodes' disks are out of its sight
    hub.Path = type("Elsewhere", (type(hub.Path()),), {"exists": lambda _: False})
print(len([*hub.shared_model_folder(find_place(), 100, os.environ["NAME"], "key").iterdir()]))
"""


@slow
def test_one_rank_asks_the_hub_and_each_cache_is_filled_once(hub, models, tmp_path):
    """Three nodes of one rank each. The first two share a cache."""
    env, asked = hub
    env |= {"HYBRID3D_RENDEZVOUS": f"file://{tmp_path}/meeting", "WORLD_SIZE": "3"}
    env |= {"LOCAL_WORLD_SIZE": "1", "NAME": "a/tiny"}
    started = [
        subprocess.Popen(
            [sys.executable, "-c", FIND],
            env=env | {"RANK": str(rank), "HF_HOME": str(tmp_path / home)},
            stdout=subprocess.PIPE,
        )
        for rank, home in enumerate("aab")
    ]
    assert [int(p.communicate()[0]) for p in started] == [len([*models("llama").iterdir()])] * 3
    assert sum("/revision/" in path for _, path in asked) == 1
    assert sum(how == "GET" and path.endswith(".safetensors") for how, path in asked) == 2


@pytest.mark.parametrize(("name", "said"), [("gated", "Ask the authors."), ("silent", "imeout")])
def test_a_hub_that_refuses_or_is_silent_is_quoted_in_full(name, said, hub, tmp_path):
    done = python(FIND, hub[0] | {"NAME": f"a/{name}", "HF_HOME": str(tmp_path)}, timeout=100)
    assert "InputError: key: a/" in (last := done.stderr.splitlines()[-1]) and said in last


# Each host's own name resolves to 127.0.1.1, as on Debian and Ubuntu.
HOSTS = r"""
set -e
out=$1; shift
mount -t tmpfs tmpfs /run
ip link add eth1 type veth peer name eth2
for n in 1 2; do
  ip netns add host$n
  ip link set eth$n netns host$n
  ip -n host$n address add 10.0.0.$n/24 dev eth$n
  ip -n host$n link set eth$n up
  ip -n host$n link set lo up
  printf '%s\n' "127.0.0.1 localhost" "127.0.1.1 host$n" >/run/hosts$n
  echo "10.0.0.$((3 - n)) host$((3 - n))" >>/run/hosts$n
done
for n in 1 2; do
  nsenter --net=/run/netns/host$n unshare --uts --mount sh -c \
    "hostname host$n && mount --bind /run/hosts$n /etc/hosts && exec \"\$@\"" \
    - "$@" >>"$out/log$n" 2>&1 &
  pids="$pids $!"
done
for pid in $pids; do wait $pid; done
"""


@slow
def test_two_hosts_train_are_killed_and_resume_under_torchrun(models, job, tmp_path):
    namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    env = PLAIN | {"PATH": f"{PLAIN['PATH']}:/usr/sbin", "CUDA_VISIBLE_DEVICES": ""}
    env["OMP_NUM_THREADS"] = "1"  # as the unbroken run has it
    if os.getuid() or subprocess.run([*namespaces, "ip", "link"], env=env).returncode:
        pytest.skip("needs root, iproute2 and the right to make namespaces")
    overrides = job(models("llama"), pp=2, steps=12, trainer__save_freq=1)
    torchrun = "-m torch.distributed.run --nnodes=2 --nproc-per-node=1 --rdzv-backend=c10d"
    command = [*namespaces, "bash", "-c", HOSTS, "-", tmp_path, sys.executable, *torchrun.split()]
    command += ["--rdzv-endpoint=host1:29400", "-m", "hybrid3d.main_ppo", *overrides]

    def logs():
        return "".join(path.read_text() for path in tmp_path.glob("log*"))

    hosts = subprocess.Popen(command, env=env)
    try:
        while not checkpoints(tmp_path / "run"):
            assert hosts.poll() is None, logs()
            time.sleep(0.01)
    finally:
        processes = (
            psutil.Process(hosts.pid).children(recursive=True) if hosts.poll() is None else []
        )
        hosts.send_signal(signal.SIGKILL)
        psutil.wait_procs(processes, timeout=60)
        hosts.wait()
    killed_at = max(checkpoints(tmp_path / "run"))
    assert subprocess.run(command, env=env, timeout=400).returncode == 0, logs()
    assert killed_at < 12 and f"resumed from {tmp_path}/run/global_step_{killed_at}" in logs()
    ranks.Launched(2, [*overrides, f"trainer.default_local_dir={tmp_path}/whole"]).succeeds()
    assert_same_end(tmp_path / "run", tmp_path / "whole", step=12)
