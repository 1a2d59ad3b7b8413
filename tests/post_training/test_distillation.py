"""On-policy distillation, against a plain loop on transformers."""

import shutil

import pytest

from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.startup.inputs import read_inputs
from tests import oracle, ranks, tiny

TEACHER = "distillation__teacher_models__teacher_model__model_path"
ALONE = {"use_task_rewards": False}
TOP_K = {"loss_mode": "forward_kl_topk", "topk": 5}
CASES = {  # ranks, the loss, and the layouts
    "k3 beside rewards": (1, {"distillation_loss_coef": 0.3, "loss_max_clamp": 1.5}, {}),
    "k1 as an advantage, PP2": (
        2,
        ALONE | {"loss_mode": "k1", "use_policy_gradient": True, "clip_ratio_high": 0.05},
        {"pp": 2, "distillation__teacher__megatron__tensor_model_parallel_size": 2},
    ),
    "top k, TP2": (
        2,
        ALONE | TOP_K | {"log_prob_min_clamp": -5.5},
        {"tp": 2, "distillation__teacher__megatron__tensor_model_parallel_size": 2},
    ),
    "top k, CP2": (
        2,
        ALONE | TOP_K,
        {"cp": 2, "distillation__teacher__megatron__context_parallel_size": 2},
    ),
    "top k as an advantage, FSDP": (
        2,
        TOP_K | {"use_policy_gradient": True},
        {
            "actor__strategy": "fsdp2",
            "distillation__teacher__megatron__pipeline_model_parallel_size": 2,
        },
    ),
}


def distilling(job, models, loss, **changes):
    own = {f"distillation__distillation_loss__{name}": value for name, value in loss.items()}
    teacher = {TEACHER: models("qwen3", seed=1, vocab_size=130)}
    settings = {"distillation__enabled": True, "rollout__temperature": 0.8} | teacher | own
    return job(models("llama"), actor__ppo_mini_batch_size=2, **settings | changes)


def assert_equals_the_plain_loop(size, overrides, tmp_path, teacher_of=lambda sample: None):
    results, plain = ranks.run(size, ranks.fit, overrides), oracle.Run(load_config(overrides))
    for step in 1, 2:
        samples = tiny.read_lines(tmp_path / f"samples/{step}.jsonl")
        plain.step([sample | {"teacher": teacher_of(sample)} for sample in samples])
    oracle.assert_same_gradients(
        [r["gradients"]["actor"] for r in results], plain.gradients["actor"]
    )
    last = tiny.read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert last["distillation/loss"] == pytest.approx(
        sum(plain.logged["distillation/loss"][2:]) / 2, rel=1e-3
    )
    assert (
        last["distillation/loss_min"]
        < last["distillation/abs_loss"]
        < last["distillation/loss_max"]
    )


@pytest.mark.ranks
@pytest.mark.parametrize("case", CASES)
def test_a_loss_and_its_gradients_equal_a_plain_loops(case, models, job, tmp_path):
    size, loss, layouts = CASES[case]
    assert_equals_the_plain_loop(size, distilling(job, models, loss, **layouts), tmp_path)


def two_teachers(models, tmp_path, subjects="ab"):
    rows = [tiny.row(f"{s}{index}", subject=s) for index in range(8) for s in subjects]
    return {
        "data__train_files": tiny.write_rows(tmp_path / "subjects.jsonl", rows),
        "distillation__teacher_key": "subject",
        "distillation__teacher_models__teacher_model__key": "a",
        "distillation__teacher_models__other": f"{{key:b,model_path:{models('llama', seed=2)}}}",
    }


@pytest.mark.ranks
@pytest.mark.parametrize("mode", ["abs", "k2"])
def test_each_row_learns_from_its_own_teacher(mode, models, job, tmp_path):
    overrides = distilling(
        job, models, ALONE | {"loss_mode": mode}, **two_teachers(models, tmp_path)
    )
    assert_equals_the_plain_loop(1, overrides, tmp_path, lambda s: s["input"].split("user: ")[1][0])


def test_what_cannot_be_distilled_is_refused_before_any_model_loads(models, job, tmp_path):
    def refused(match, loss=ALONE, **changes):
        config = load_config(distilling(job, models, loss, **changes))
        with pytest.raises(InputError, match=match):
            read_inputs(resolve(config, 1), ranks.ALONE, None, trains=True)

    other = shutil.copytree(models("llama"), tmp_path / "other")
    tiny.write_tokenizer(other, order=-1)
    refused("model_path: the teacher has another vocabulary", **{TEACHER: other})
    refused("smaller than the actor's", **{TEACHER: models("llama", vocab_size=100)})
    refused("needs distillation.teacher_models", **{TEACHER: "null"})
    refused("use_policy_gradient=true", {"loss_mode": "k1"})
    refused("line 3: subject='c' is the key of no teacher", **two_teachers(models, tmp_path, "abc"))
    keyless = two_teachers(models, tmp_path) | {"distillation__teacher_models__other__key": "null"}
    refused("a key of its own", **keyless)


def test_verls_main_example_needs_no_critic_and_names_what_has_no_effect(models, job):
    idle = {
        "distillation__nnodes": 1,
        "distillation__teacher_models__teacher_model__inference__tensor_model_parallel_size": 2,
        "actor__use_kl_loss": True,
    }
    loss = ALONE | {"loss_mode": "k1", "use_policy_gradient": True}
    overrides = distilling(job, models, loss, algorithm__adv_estimator="gae", **idle)
    config = load_config(overrides, notices := [])
    assert list(resolve(config, 1).roles) == ["actor", "teacher:teacher_model"]
    assert all(key.rpartition("__")[2] in " ".join(notices) for key in idle)
