"""How the keys for uneven stages, CP and shared experts become layouts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.parallel_state.layout import read_pipeline_layout
from hybrid3d.planner import sizes
from hybrid3d.planner.report import read_offline

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
STAGES = f"{ACTOR}.megatron.override_transformer_config"


def job(ranks, *settings, model="Qwen/Qwen3-235B-A22B", notices=None):
    common = f"actor_rollout_ref.model.path={model}", "algorithm.adv_estimator=grpo"
    return resolve(
        load_config([*common, f"{ROLLOUT}.n=2", *settings], notices), ranks, read_offline
    )


@pytest.mark.parametrize(("ep", "offered"), [(2, True), (32, False)])
def test_a_fallback_never_spreads_the_experts_over_fewer_ranks(ep, offered):
    training = f"{ACTOR}.megatron.tensor_model_parallel_size=4"
    split = f"tensor_model_parallel_size:2,data_parallel_size:{ep // 2},expert_parallel_size:{ep}"
    assert job(64, training, f"{ROLLOUT}={{{split}}}").could_generate_at_training_tp == offered


@given(st.lists(st.tuples(st.sampled_from(["t", "t|", "tt|", "|"]), st.integers(1, 3)), max_size=4))
def test_a_pipeline_layout_reads_as_megatron_reads_it(parts):
    text = "Et*2," + "".join(f"({part})*{count}" for part, count in parts) + "m|L"
    stages = PipelineParallelLayerLayout.parse_str_to_list(text)
    want = [sum(kind.name == "decoder" for kind in stage) for stage in stages]
    assert read_pipeline_layout(text, sum(want)) == tuple(want)


@pytest.mark.parametrize(
    ("settings", "stages"),
    [
        (
            "{account_for_embedding_in_pipeline_split:true,account_for_loss_in_pipeline_split:true}",
            (23, 24, 24, 23),
        ),
        ("{pipeline_model_parallel_layout:'Et*10|(t*14|)*6,L'}", (10, 14, 14, 14, 14, 14, 14, 0)),
    ],
)
def test_megatrons_keys_make_the_stages_uneven(settings, stages):
    pp = f"{ACTOR}.megatron.pipeline_model_parallel_size=4"
    assert job(4, pp, f"{STAGES}={settings}").actor.layout.stages == stages


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("Et*93L", "93 layers"),
        ("Et*94|L", "2 stages"),
        ("tE", "should be E"),
        ("E(t*90)*90L", "more than"),
    ],
)
def test_a_wrong_pipeline_layout_is_refused(text, problem):
    with pytest.raises(InputError, match=f"pipeline_model_parallel_layout: .*{problem}"):
        job(1, f"{STAGES}.pipeline_model_parallel_layout='{text}'")


def test_cp_multiplies_the_token_budget_and_reaches_the_reference():
    settings = f"{ACTOR}.ulysses_sequence_parallel_size=4", f"{ACTOR}.use_kl_loss=true"
    found = job(8, *settings)
    assert str(found.roles["ref"].layout) == "TP1 x CP4 x PP1 x DP2" and not found.notices()
    assert found.actor.update_budget.tokens == 4 * 16384
    (notice, _) = job(2, *settings).notices()
    assert "ulysses_sequence_parallel_size=4 does not divide" in notice and "CP is 2" in notice


def test_no_expert_moves_where_both_layouts_have_the_same_ep():
    experts = f"{ACTOR}.megatron={{expert_model_parallel_size:16,expert_tensor_parallel_size:1}}"
    found = job(32, experts, f"{ROLLOUT}={{tensor_model_parallel_size:2,expert_parallel_size:16}}")
    assert found.generation.dp == 8
    assert not any(sizes.lacking(found.actor.model, found.generation, rank) for rank in range(32))


def test_data_parallel_size_must_agree_with_ep_or_is_reported():
    with pytest.raises(
        InputError, match=r"must equal .*data_parallel_size x the generation TP = 2 x 1"
    ):
        job(8, f"{ROLLOUT}={{data_parallel_size:2,expert_parallel_size:8}}")
    assert job(8, f"{ROLLOUT}.data_parallel_size=2", notices=(notices := [])).generation.dp == 1
    assert "replicas share experts only if" in notices[0]


def test_a_generation_ep_below_its_tp_is_raised_with_a_notice():
    found = job(32, f"{ROLLOUT}={{tensor_model_parallel_size:4,expert_parallel_size:2}}")
    assert found.generation.ep == 4 and "raised to the generation TP" in str(found.notices())
