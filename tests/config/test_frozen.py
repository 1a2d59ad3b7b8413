"""A config is frozen, and says only what its program needs."""

import pytest
from pydantic import ValidationError

from hybrid3d.checkpoint.format import Origin, Summary
from hybrid3d.config import load_config
from hybrid3d.config.copies import with_given, with_resolved
from hybrid3d.config.defaults import Choices, is_left_out
from hybrid3d.config.dump import dump_config
from hybrid3d.config.keys import ACTOR, REF, ROLLOUT
from hybrid3d.config.programs import DPO, RM, SFT, evaluation
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.planner.load import load_of
from hybrid3d.planner.report import read_offline
from hybrid3d.runs.changes import SCORING_INPUTS
from hybrid3d.startup.experiment import NO_CHANGES, Experiment, find_changes

MODEL = "actor_rollout_ref.model.path=Qwen/Qwen2.5-7B"
TP = "megatron.tensor_model_parallel_size"


def test_a_key_cannot_be_assigned_to():
    config = load_config([])
    with pytest.raises(ValidationError, match="frozen"):
        config.actor.optim.lr = 1.0


@pytest.mark.parametrize(("change", "left_out"), [(with_given, False), (with_resolved, True)])
def test_a_copy_has_the_new_value_and_leaves_the_original_alone(change, left_out):
    key = f"{ACTOR}.optim.lr"
    config = load_config([f"{ACTOR}.optim.eps=0.5"])
    changed = change(config, {key: 3.0})
    assert (changed.actor.optim.lr, changed.actor.optim.eps) == (3.0, 0.5)
    assert is_left_out(changed, key) == left_out
    assert config.actor.optim.lr == 1e-6 and is_left_out(config, key)


def test_the_planners_choices_give_the_config_that_the_same_overrides_do():
    given = [f"{REF}.megatron.pipeline_model_parallel_size=3"]
    choices = Choices(load_config(given))
    for chosen in (
        {f"{ACTOR}.{TP}": 2, f"{ACTOR}.megatron.pipeline_model_parallel_size": 2},
        {f"{ACTOR}.ppo_max_token_len_per_gpu": 100, "critic.ppo_max_token_len_per_gpu": 50},
        {f"{ROLLOUT}.tensor_model_parallel_size": 2, f"{ROLLOUT}.expert_parallel_size": 8},
        {},
    ):
        typed = load_config([*given, *(f"{key}={value}" for key, value in chosen.items())])
        assert choices.config_with(chosen).model_dump() == typed.model_dump()


@pytest.mark.parametrize(
    ("program", "roles"),
    [(SFT, ["actor"]), (DPO, ["actor", "ref"]), (RM, ["actor"]), (evaluation(None), ["actor"])],
)
def test_a_program_without_advantages_names_no_estimator_and_gets_no_critic(program, roles):
    config = load_config([MODEL, "data.val_files=held_out.jsonl"], program=program)
    assert is_left_out(config, "algorithm.adv_estimator")
    assert list(resolve(config, 1, read_offline).roles) == roles


def test_a_key_that_sft_does_not_use_is_no_change_on_resuming(tmp_path):
    config = load_config([MODEL], program=SFT)
    origin = Origin(command="sft", weights={})
    inputs = dict.fromkeys(SCORING_INPUTS, 0)
    saved = Summary.model_construct(origin=origin, inputs=inputs)

    def changes_since(values):
        (tmp_path / "config.yaml").write_text(dump_config(with_given(config, values)))
        return find_changes(tmp_path, saved, Experiment(origin, dump_config(config), inputs))

    assert changes_since({"algorithm.adv_estimator": "grpo"}) == NO_CHANGES
    assert changes_since({f"{ACTOR}.optim.lr": 0.5}).of_training


def test_a_plan_for_pairs_takes_a_prompts_length():
    config = load_config(["data.max_length=1000"], program=DPO)
    load = load_of(config, prompt=400)
    assert (load.prompt_tokens, load.response_tokens) == (400, 600)
    with pytest.raises(InputError, match=r"400 \+ 601 is over data.max_length=1000"):
        load_of(config, 400, 601)
