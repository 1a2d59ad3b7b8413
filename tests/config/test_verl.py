"""The keys and the dumped configs of verl 0.9.1."""

from operator import attrgetter

import pytest

from hybrid3d.config import load_config
from hybrid3d.config.correction import rejection_rules
from hybrid3d.config.vllm_arguments import active_arguments
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.planner.report import read_offline

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
MODEL, GRPO = "actor_rollout_ref.model.path=Qwen/Qwen3-8B", "algorithm.adv_estimator=grpo"
IS = "algorithm.rollout_correction.rollout_is"
# It has one case of each thing that verl's dumps do and a user's file would not.
DUMP = """
actor_rollout_ref:
  actor:
    optim: {clip_grad: 0.5}
    _target_: verl.workers.config.McoreActorConfig
    grad_clip: 1.0
    use_dynamic_bsz: false
    megatron: {qat: {enable: false}, override_transformer_config: {recompute_granularity: full}}
  ref:
    megatron:
      override_transformer_config: ${actor_rollout_ref.actor.megatron.override_transformer_config}
  rollout:
    name: ???
    qat: ${oc.select:critic.fsdp.qat,${oc.select:actor_rollout_ref.actor.megatron.qat,null}}
critic: {model: {path: ~/models/deepseek-llm-7b-chat}}
"""


def test_a_dumped_config_plans_once_a_model_is_named(tmp_path):
    (tmp_path / "dump.yaml").write_text(DUMP)
    given = [str(tmp_path / "dump.yaml"), "actor_rollout_ref.model.path=Qwen/Qwen3-8B"]
    job = resolve(config := load_config(given, notices := []), 8, read_offline)
    assert config.actor.optim.clip_grad == 0.5 and config.critic.model.path == "Qwen/Qwen3-8B"
    assert config.actor_rollout_ref.ref.megatron.override_transformer_config.recompute_granularity
    assert job.actor.update_budget == (16384, None)
    assert any("sized by tokens" in text and "use_dynamic_bsz" in text for text in notices)


def test_all_refusals_come_in_one_message():
    settings = [
        "data.sede=1",
        "skip.rollout.enable=true",
        "data.train_batch_size=x",
        f"{ROLLOUT}.name=sglang",
        f"{ROLLOUT}.do_sample=false",
        f"{ROLLOUT}.engine_kwargs.vllm.speculative_config={{method:mtp}}",
        f"{ROLLOUT}.engine_kwargs.vllm.swap_spce=3",
        "trainer.logger=consle",
        "algorithm.adv_estimator=opo",
    ]
    with pytest.raises(InputError) as caught:
        load_config(settings)
    lines = str(caught.value).splitlines()
    assert len(lines) == len(settings) and "not support speculative decoding" in str(caught.value)
    assert all(any(each.partition("=")[0] in line for line in lines) for each in settings)


CONTRADICTORY = [
    f"{ROLLOUT}.max_model_len=100",
    "algorithm.rollout_correction.rollout_rs=geometric",
    f"{ACTOR}.ppo_mini_batch_size=7",
    f"{ROLLOUT}.multi_turn.format=morse",
]


@pytest.mark.parametrize("other", ["data.sede=1", f"{ROLLOUT}.tensor_model_parallel_size=3"])
def test_keys_that_contradict_each_other_come_in_the_same_message(other):
    valid = [MODEL, GRPO, f"{ROLLOUT}.agent.default_agent_loop=tool_agent"]
    with pytest.raises(InputError) as caught:
        resolve(load_config([*valid, *CONTRADICTORY, other]), 8, read_offline)
    lines = str(caught.value).splitlines()
    assert len(lines) == len(CONTRADICTORY) + 1 and "'geometric' is not" in str(caught.value)
    assert all(each.partition("=")[0] in str(caught.value) for each in [*CONTRADICTORY, other])


def test_the_default_that_replaces_a_bad_value_contradicts_nothing():
    with pytest.raises(InputError, match=r"^data\.train_batch_size: [^\n]*$"):
        load_config(["data.train_batch_size=7x", f"{ACTOR}.ppo_mini_batch_size=7"])


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        (
            [f"{ROLLOUT}.enable_chunked_prefill=false", "data.max_response_length=8192"],
            f"{ROLLOUT}.max_num_batched_tokens",
            512 + 8192,
        ),
        (
            ["trainer.v1={trainer_mode:colocate_async,colocate_async:{num_warmup_batches:4}}"],
            "trainer.v1.sampler.max_off_policy_threshold",
            5,
        ),
        ([f"{ACTOR}.loss_scale_factor=100"], "critic.loss_scale_factor", 100),
        (
            ["data.max_response_length=40960", f"{ROLLOUT}.max_model_len=40960"],
            "data.max_response_length",
            40960,  # All of the model's positions.
        ),
    ],
)
def test_a_key_follows_others_as_verls_users_expect(settings, key, value):
    job = resolve(load_config([MODEL, *settings]), 8, read_offline)
    assert attrgetter(key)(job.config) == value


@pytest.mark.parametrize(
    "key",
    [f"{ROLLOUT}.moe_data_parallel_size", f"{ACTOR}.calculate_x", "data.z"],
)
def test_only_a_key_that_is_really_near_is_offered(key):
    with pytest.raises(InputError, match=f"^unknown key {key}$"):
        load_config([f"{key}=1"])


def test_a_key_in_a_section_is_not_offered_an_alias_without_one():
    with pytest.raises(InputError, match=f"did you mean {ACTOR}.ppo_max_token_len_per_gpu"):
        load_config(["actor_rollout_ref.ref.ppo_max_token_len_per_gpu=4"])


@pytest.mark.parametrize(
    ("more", "strategy", "said"),
    [
        ([], "megatron", True),
        (["model_engine=dp"], "fsdp2", False),
        (["--config-name=ppo_trainer", "model_engine=megatron"], "megatron", False),
    ],
)
def test_a_line_for_fsdp_trains_with_it_or_says_that_it_does_not(more, strategy, said):
    config = load_config([f"{ACTOR}.fsdp_config.optimizer_offload=true", *more], notices := [])
    assert config.actor.strategy == strategy
    assert any("verl would use FSDP" in text for text in notices) == said


@pytest.mark.parametrize(
    ("rules", "bounds"),
    [
        ("token_k4", "2"),
        ("token_k1", "null"),
        ("token_k2", "1_2"),
        ("token_k1", "2_1"),
        ("token_k1", "1,2"),
    ],
)
def test_a_bad_rule_of_rejection_sampling_is_refused(rules, bounds):
    key = "algorithm.rollout_correction.rollout_rs"
    config = load_config([f"{key}={rules}", f"{key}_threshold={bounds}"])
    with pytest.raises(InputError, match=key):
        rejection_rules(config.algorithm.rollout_correction)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ([f"{ROLLOUT}.name=vllm"], "verl would use FSDP"),
        ([f"{ACTOR}.policy_loss.loss_mode=gspo", f"{ACTOR}.loss_agg_mode=token-mean"], "its paper"),
        ([f"{ACTOR}.policy_loss.loss_mode=gspo", f"{ROLLOUT}.name=vllm"], "its paper"),
        ([f"{IS}=token", f"{IS}_threshold=0.52"], "below 1"),
        (["reward_model.enable=true", "custom_reward_function.path=judge.py"], "as a judge"),
        ([f"{ROLLOUT}.max_model_len=768"], "cuts the responses"),
        (["data.max_response_length=8192", f"{ROLLOUT}.enable_chunked_prefill=false"], "is raised"),
        ([f"+{ROLLOUT}.engine_kwargs.vllm.tool_call_parser=hermes"], "how tool calls are read"),
    ],
)
def test_a_line_that_may_mean_something_else_gets_a_notice(settings, said):
    load_config(settings, notices := [])
    load_config([*settings[:-1], f"{ACTOR}.megatron.sequence_parallel=true"], others := [])
    assert said in str(notices) and said not in str(others)


@pytest.mark.parametrize(("text", "value"), [("0.5_2", "0.5_2"), ("1_2", "1_2"), ("1_000", 1e3)])
def test_an_underscore_parts_two_bounds_unless_it_parts_thousands(text, value):
    config = load_config([f"{IS}_threshold={text}"])
    assert config.algorithm.rollout_correction.rollout_is_threshold == value


@pytest.mark.parametrize(
    "setting",
    [
        "data.video_key=clip",
        f"{ACTOR}.optimizer_offload=true",
        "reward.reward_manager.nam=batch",
    ],
)
def test_a_key_that_would_change_the_run_is_not_just_reported(setting):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        load_config([setting])


def test_vllm_does_not_get_arguments_that_are_reported_as_idle():
    given = {"enable_lora": True, "swap_space": 4, "speculative_config": {}, "block_size": 32}
    assert active_arguments(given) == {"block_size": 32}
