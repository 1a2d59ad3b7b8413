"""`hybrid3d eval`."""

import json
import shutil
import subprocess
import sys

import pytest

from hybrid3d.cli import main
from hybrid3d.commands import evaluate
from hybrid3d.config import load_config
from hybrid3d.config.programs import evaluation
from hybrid3d.parallel_state.cluster import CARDS, Cluster
from hybrid3d.planner.generation import plan_for_generation
from hybrid3d.planner.report import read_offline
from tests import ranks, tiny

SAMPLED = {"rollout__val_kwargs": "{n:4,temperature:0.9}", "data__val_max_samples": 6}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.ranks
def test_a_checkpoint_scores_what_its_run_logged_and_the_run_is_untouched(models, job, tmp_path):
    """The training files and the first model are gone, and the layout is another."""
    model, run = shutil.copytree(models("qwen2"), tmp_path / "model"), tmp_path / "run"
    settings = SAMPLED | {"data__val_files": tiny.write_prompts(tmp_path / "held-out.jsonl", 9)}
    settings |= {"algorithm__adv_estimator": "gae", "actor__use_kl_loss": True, "pp": 2}
    settings |= {"trainer": f"{{save_freq:1,test_freq:1,validation_data_dir:{run}/answers}}"}
    ranks.run(2, ranks.just_fit, job(model, **settings))
    shutil.rmtree(model), (tmp_path / "prompts.jsonl").unlink()
    before, logged = contents(run), tiny.read_lines(run / "metrics.jsonl")
    layout = "trainer.n_gpus_per_node=2", "actor_rollout_ref.rollout.tensor_model_parallel_size=2"
    command = sys.executable, "-m", "hybrid3d", "eval", run / "config.yaml", *layout, "--json"
    done = subprocess.run([*command, "--checkpoint", run], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    wanted, earlier = ({k: v for k, v in logged[i].items() if k.startswith("val-")} for i in (2, 1))
    assert json.loads(done.stdout) == pytest.approx(wanted) and wanted != pytest.approx(earlier)
    assert "val-core/tiny/acc/pass@4" in wanted
    assert contents(run) == before
    assert "in the run's folder): trainer.validation_data_dir" in done.stderr


def what_is_loaded(world, overrides):
    from hybrid3d import Session
    from hybrid3d.training.engine import MegatronEngine

    made, make = [], MegatronEngine.__init__
    MegatronEngine.__init__ = lambda self, role, *rest: (
        made.append(role.name) or make(self, role, *rest)
    )
    job = evaluate.plan(evaluate.load(overrides, None, []), world.place, [])
    with Session.for_generation(job, world, None) as session:
        return made, session.validate()


@pytest.mark.ranks
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_model_scores_as_before_training_with_no_trainer_loaded(family, models, job, tmp_path):
    settings = SAMPLED | {"data__val_files": tmp_path / "prompts.jsonl", "gen_tp": 2}
    settings |= {"algorithm__adv_estimator": "gae", "actor__use_kl_loss": True}
    judge = f"{{enable:true,model_path:{models('qwen2', classifier=True)}}}"
    overrides = job(models(family), reward__reward_model=judge, **settings)
    (made, metrics), _ = ranks.run(2, what_is_loaded, overrides)
    assert made == ["reward_model"] and not (tmp_path / "run").exists()
    ranks.run(2, ranks.just_fit, [*overrides, "trainer.val_only=true"])
    (logged,) = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert metrics | {"step": 0} == pytest.approx(logged, abs=1e-5)


def test_training_keys_are_reported_and_cannot_refuse_the_job(models, job, tmp_path):
    settings = {"data__val_files": "held-out.jsonl", "pp": 7, "actor__ppo_mini_batch_size": 3}
    config = evaluate.load(job(models("llama"), **settings), None, notices := [])
    (notice,) = notices
    assert "pipeline_model_parallel_size" in notice and "actor_rollout_ref.rollout.n," in notice
    assert "val_files" not in notice and "max_response_length" not in notice
    assert [*evaluate.plan(config, ranks.ALONE.place, []).roles] == ["actor"]


def test_missing_files_are_named_at_once(models, tmp_path, capsys):
    model = f"actor_rollout_ref.model.path={models('llama')}"
    for arguments, message in (
        ([model], "data.val_files"),
        (["--checkpoint", tmp_path], "holds none"),
    ):
        with pytest.raises(SystemExit, match="2"):
            main(["eval", *map(str, arguments)])
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "given", "tp"), [("7B", "auto", 1), ("72B", "auto", 4), ("72B", 8, 8)]
)
def test_the_generation_tp_is_the_smallest_that_fits(model, given, tp):
    keys = f"model.path=Qwen/Qwen2.5-{model}", f"rollout.tensor_model_parallel_size={given}"
    config = evaluate.load(
        ["data.val_files=x", *(f"actor_rollout_ref.{k}" for k in keys)], None, []
    )
    job = plan_for_generation(config, Cluster(CARDS["h100"], 8, 8), [], read_offline)
    assert job.generation.tp == tp


def test_several_greedy_responses_to_a_prompt_get_a_notice():
    given = ["data.val_files=v.jsonl", "actor_rollout_ref.rollout.val_kwargs.n=4"]
    load_config(given, notices := [], evaluation(None))
    load_config([*given, "actor_rollout_ref.rollout.val_kwargs.temperature=1"], notices)
    assert len(notices) == 1 and "validation is greedy" in notices[0]
