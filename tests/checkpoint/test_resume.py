"""A run that is stopped, killed or moved goes on as if nothing had happened."""

import json
import os
import random
import resource
import signal
import time
from pathlib import Path

import pytest
import torch

from hybrid3d.checkpoint.export import export
from hybrid3d.config import load_config
from hybrid3d.runs.folder import checkpoints, starting_checkpoint
from tests import ROOT, ranks, tiny
from tests.checkpoints import assert_same_end, learning, resume_and_save, stored

slow = pytest.mark.ranks
KILLS = int(os.environ.get("KILLS", 2))

# All that a resume could forget: a shuffled order over two epochs, a schedule, a moving KL weight.
STATEFUL = {
    "steps": 6,
    "data__train_max_samples": 17,
    "actor__ppo_mini_batch_size": 2,
    "actor__shuffle": True,
    "actor__optim": "{lr_warmup_steps:5,lr_decay_steps:9,lr_decay_style:cosine}",
    "algorithm__use_kl_in_reward": True,
    "algorithm__kl_ctrl": "{type:adaptive,kl_coef:0.1,horizon:20}",
    "trainer__save_freq": 3,
}
OFFLOAD = {"actor__megatron__optimizer_offload": True, "critic__megatron__param_offload": True}
BACKGROUND = {"actor__checkpoint__async_save": True}


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"pp": 2},
        {"algorithm__adv_estimator": "gae", "trainer__critic_warmup": 2} | OFFLOAD | BACKGROUND,
        {"actor__strategy": "fsdp2", "actor__fsdp_config__offload_policy": True},
    ],
    ids=["GRPO", "PPO", "FSDP"],
)
def test_six_steps_equal_three_and_three(settings, models, job, tmp_path):
    def run(name, **more):
        folders = {"trainer__default_local_dir": tmp_path / name}
        folders["trainer__rollout_data_dir"] = tmp_path / name / "samples"
        return ranks.Launched(2, job(models("qwen3"), **STATEFUL | settings | folders | more))

    run("whole").succeeds()
    run("parts", steps=3).succeeds()
    assert "resumed from" in run("parts").succeeds()
    assert_same_end(tmp_path / "parts", tmp_path / "whole")
    last = [tiny.read_lines(tmp_path / name / "samples/6.jsonl") for name in ("parts", "whole")]
    assert last[0] == last[1]
    fourth = learning(tmp_path / "parts")[3]
    assert fourth["actor/reward_kl_penalty"] > 1e-3, "the reference is not the trained policy"


@slow
@pytest.mark.parametrize(
    ("family", "written", "read"),
    [
        ("qwen2", (4, {"tp": 2, "pp": 2}), [(2, {}), (1, {}), (2, {"actor__strategy": "fsdp2"})]),
        ("deepseek_v3", (2, {"ep": 2}), [(1, {})]),
    ],
)
def test_a_checkpoint_resumes_in_any_layout(family, written, read, models, job, tmp_path):
    model = models(family, tie_word_embeddings=family == "qwen2")
    ranks.Launched(written[0], job(model, trainer__save_freq=1, **written[1])).succeeds()
    source = tmp_path / "run/global_step_1"
    for index, (size, layout) in enumerate(read):
        folder = tmp_path / str(index)
        place = f"{{resume_mode:resume_path,resume_from_path:{source},default_local_dir:{folder}}}"
        overrides = job(model, trainer__save_freq=1, trainer=place, **layout)
        ranks.run(size, resume_and_save, overrides)
        torch.testing.assert_close(stored(folder / source.name), stored(source), rtol=0, atol=0)
        summaries = [
            (f / source.name / "checkpoint.json").read_text() for f in (folder, source.parent)
        ]
        assert summaries[0] == summaries[1]
        ends = (stored(each / "global_step_2") for each in (folder, source.parent))
        torch.testing.assert_close(*ends, rtol=0, atol=1e-4)


def slow_disk(rank):
    from hybrid3d.checkpoint import format as checkpoint

    checksum = checkpoint.checksum
    checkpoint.checksum = lambda path: time.sleep(0.1) or checksum(path)


@slow
@pytest.mark.timeout(100 * KILLS + 200)
def test_runs_that_are_killed_at_any_moment_end_as_the_unbroken_one(models, job, tmp_path):
    """KILLS=20 is the long version. Every other kill is during a save; one checkpoint is kept."""

    def run(folder, **more):
        settings = {"trainer__save_freq": 1, "trainer__max_actor_ckpt_to_keep": 1, **more}
        settings["trainer__default_local_dir"] = folder
        return ranks.Launched(2, job(models("llama"), **STATEFUL | settings), slow_disk)

    unbroken = run(tmp_path / "whole").until((tmp_path / "whole/config.yaml").exists)
    start = time.monotonic()
    unbroken.succeeds()
    seconds, rng, cut_off = time.monotonic() - start, random.Random(0), 0
    for kill in range(KILLS):
        folder, settings = tmp_path / str(kill), BACKGROUND if kill % 4 > 1 else {}
        killed = run(folder, **settings).until((folder / "config.yaml").exists)
        if kill % 2:
            time.sleep(rng.uniform(0, 0.8 * seconds))
        else:
            killed.until((folder / f".global_step_{rng.randint(2, 5)}.partial").exists)
            time.sleep(rng.uniform(0, 0.1))
        killed.signal(signal.SIGKILL).statuses()
        cut_off += any(folder.glob(".*.partial"))
        assert kill % 2 or checkpoints(folder), "the earlier checkpoint is gone"
        run(folder, **settings).succeeds()
        assert_same_end(folder, tmp_path / "whole")
        assert not list(folder.glob(".global_step_*"))
    print(f"{cut_off} of {KILLS} kills cut a save off")
    assert cut_off


def fill_the_disk(rank):
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@slow
@pytest.mark.parametrize("settings", [{}, BACKGROUND], ids=["at once", "in the background"])
def test_a_full_disk_on_one_rank_leaves_the_last_checkpoint(settings, models, job, tmp_path):
    settings = settings | {"trainer__save_freq": 1, "trainer__max_actor_ckpt_to_keep": 1}
    ranks.Launched(2, job(models("llama"), steps=1, **settings)).succeeds()
    before = stored(tmp_path / "run/global_step_1")
    failed = ranks.Launched(2, job(models("llama"), **settings), fill_the_disk)
    failed.processes[0].join()
    assert failed.signal(signal.SIGKILL).statuses()[0] == 1
    assert "error: cannot save" in failed.output() and "rank 1: " in failed.output()
    assert [path.name for path in tmp_path.glob("run/*global_step*")] == ["global_step_1"]
    torch.testing.assert_close(stored(tmp_path / "run/global_step_1"), before, rtol=0, atol=0)


@slow
def test_a_signal_to_one_rank_or_the_stop_file_saves_and_ends_all(models, job, tmp_path):
    overrides, folder = job(models("llama"), steps=299), tmp_path / "run"
    run = ranks.Launched(2, overrides).until((folder / "metrics.jsonl").exists)
    intruder = ranks.Launched(1, overrides)
    assert intruder.statuses() == [2] and "another run is using" in intruder.output()
    assert not (folder / ".failed").exists(), "it would keep the first job from restarting"
    assert run.signal(signal.SIGTERM, slice(1, 2)).statuses() == [143, 143]
    (first,) = checkpoints(folder)
    assert first == learning(folder)[-1]["step"] < 299
    run = ranks.Launched(2, overrides)
    run.until(lambda: (folder / "metrics.jsonl").read_text().count("\n") > first)
    (folder / "STOP").touch()
    assert "as asked" in run.succeeds() and not (folder / "STOP").exists()
    assert [row["step"] for row in learning(folder)] == [*range(1, max(checkpoints(folder)) + 1)]


@slow
def test_a_damaged_newer_or_foreign_checkpoint_is_refused_by_name(models, job, tmp_path):
    overrides = job(models("llama"), steps=1, trainer__save_freq=1)
    ranks.Launched(1, overrides).succeeds()
    checkpoint = tmp_path / "run/global_step_1"

    def refusal(*more, **changes):
        originals = {name: (checkpoint / name).read_bytes() for name in changes.get("files", {})}
        for name, change in changes.get("files", {}).items():
            (checkpoint / name).write_bytes(change(originals[name]))
        run = ranks.Launched(1, [*overrides, *more])
        assert run.statuses() == [2] and "loading the models" not in run.output()
        for name, content in originals.items():
            (checkpoint / name).write_bytes(content)
        return run.output().splitlines()[-1]

    moments, summary = "actor/exp_avg-00000.safetensors", "checkpoint.json"
    assert f"{moments} is damaged" in refusal(
        files={moments: lambda b: b[:-1] + bytes([b[-1] ^ 1])}
    )
    for side in "config.json", "tokenizer.json", "chat_template.jinja":
        damage = {f"actor/huggingface/{side}": lambda b: b + b" "}
        assert f"{side} is damaged" in refusal(files=damage)
    assert "index.json: not valid JSON" in refusal(files={"actor/index.json": lambda b: b[:-9]})
    assert "format 99" in refusal(files={summary: lambda b: b.replace(b'mat": 1', b'mat": 99')})
    assert "`rollouts`" in refusal(files={summary: lambda b: b.replace(b'mat": 1', b'mat": 2')})
    assert "damaged: data" in refusal(files={summary: lambda b: b.replace(b'"data"', b'"x"')})
    assert "actor and critic" in refusal("algorithm.adv_estimator=gae")
    assert "is not of the model" in refusal(f"actor_rollout_ref.model.path={models('qwen3')}")
    other_rope = models("llama", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    assert "is not of the model" in refusal(f"actor_rollout_ref.model.path={other_rope}")


@slow
def test_a_stored_checkpoint_of_format_1_exports_and_resumes(job, tmp_path):
    source = ROOT / "tests/format-1"
    (tmp_path / "run").mkdir()
    (tmp_path / "run/global_step_1").symlink_to(source)
    export(source, tmp_path / "model")
    settings = {"algorithm__adv_estimator": "gae", "trainer__save_freq": 1, "actor__optim__lr": 0}
    settings |= {"algorithm__use_kl_in_reward": True, "algorithm__kl_ctrl__kl_coef": 0.25}
    assert "resumed from" in ranks.Launched(1, job(tmp_path / "model", **settings)).succeeds()
    before, after = stored(source), stored(tmp_path / "run/global_step_2")
    assert all(torch.equal(before[k], after[k]) for k in before if k[:2] == ("actor", "weight"))
    summary = json.loads((tmp_path / "run/global_step_2/checkpoint.json").read_text())
    assert (summary["data"]["drawn"], summary["models"]["critic"]["updates"]) == (8, 2)
    assert summary["kl_coefficient"] == 0.25 and [*checkpoints(tmp_path / "run")] == [1, 2]


@pytest.mark.parametrize("mode", ["disable", "resume_path"])
def test_a_restarted_job_goes_on_whatever_its_resume_mode(mode, tmp_path, monkeypatch):
    (own := tmp_path / "global_step_4").mkdir()
    (tmp_path / ".job").write_text("17")
    given = f"trainer={{default_local_dir:{tmp_path},resume_mode:{mode},resume_from_path:other}}"
    trainer, first = load_config([given]).trainer, Path("other") if mode == "resume_path" else None
    for job_id, restarts, expected in ("17", "0", first), ("18", "1", first), ("17", "1", own):
        monkeypatch.setenv("SLURM_JOB_ID", job_id)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        assert starting_checkpoint(trainer) == expected
