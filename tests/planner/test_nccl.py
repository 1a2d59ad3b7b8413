"""The planner's estimate of NCCL's buffers."""

import pytest

from hybrid3d.config import load_config
from hybrid3d.job.job import resolve
from hybrid3d.parallel_state.cluster import CARDS, GIB, Cluster
from hybrid3d.planner import memory
from hybrid3d.planner.estimate import estimate
from hybrid3d.planner.load import load_of
from hybrid3d.planner.nccl import MIB, switch_peers
from hybrid3d.planner.report import read_offline
from hybrid3d.reshard.plan import plan_switch

DENSE = "Qwen/Qwen2.5-7B"
EXPERTS = "Qwen/Qwen3-30B-A3B"
ACTOR = "actor_rollout_ref.actor"
TP = f"{ACTOR}.megatron.tensor_model_parallel_size"
PP = f"{ACTOR}.megatron.pipeline_model_parallel_size"
EP = f"{ACTOR}.megatron.expert_model_parallel_size"
GENERATION_TP = "actor_rollout_ref.rollout.tensor_model_parallel_size"
GENERATION_EP = "actor_rollout_ref.rollout.expert_parallel_size"


def job_of(model, ranks, settings):
    given = [f"actor_rollout_ref.model.path={model}", "algorithm.adv_estimator=grpo"]
    config = load_config([*given, f"{GENERATION_TP}=1", *settings.split()])
    return resolve(config, ranks, read_offline)


def planned_mib(model, ranks, settings="", card="h100"):
    """Return what a plan sets aside for NCCL while the job generates."""
    job = job_of(model, ranks, settings)
    found = estimate(job, Cluster(CARDS[card], ranks, min(ranks, 8)), load_of(job.config))
    return round((found.memory["generation"]["other"] - memory.CONTEXT) / MIB)


def test_one_rank_needs_no_buffers():
    assert planned_mib(DENSE, 1) == 0


def test_an_all_to_all_on_nvlink_takes_384_mib_for_each_peer():
    """The gradient's sum over expert DP becomes a gather of token counts, of the same size."""
    whole_experts = f"{GENERATION_TP}=4 {GENERATION_EP}=8"
    with_ep = planned_mib(EXPERTS, 8, f"{whole_experts} {EP}=8")
    assert with_ep - planned_mib(EXPERTS, 8, f"{whole_experts} {EP}=1") == 7 * 384


def test_the_switch_takes_384_mib_for_each_peer_on_one_node_and_far_less_on_several():
    def cost_of_the_switch(ranks):
        gathering = planned_mib(DENSE, ranks, f"{TP}=4 {GENERATION_TP}=2")
        return gathering - planned_mib(DENSE, ranks, f"{TP}=4 {GENERATION_TP}=4")

    nvls = 4 * 32  # which only vLLM's group of four has
    assert cost_of_the_switch(8) + nvls == 384
    assert 0 < cost_of_the_switch(16) + nvls < 128


def test_pcie_needs_far_fewer_buffers_than_nvlink():
    on_pcie = planned_mib(EXPERTS, 8, f"{EP}=8", card="h100-pcie")
    assert on_pcie * MIB < GIB < planned_mib(EXPERTS, 8, f"{EP}=8") * MIB / 5


def test_a_reference_adds_buffers_only_if_its_layout_is_its_own():
    alone = planned_mib(DENSE, 8, f"{TP}=2")
    with_reference = f"{TP}=2 {ACTOR}.use_kl_loss=true"
    assert planned_mib(DENSE, 8, with_reference) == alone
    own_tp = "actor_rollout_ref.ref.megatron.tensor_model_parallel_size=4"
    assert planned_mib(DENSE, 8, f"{with_reference} {own_tp}") > alone


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (DENSE, f"{GENERATION_TP}=2"),
        (DENSE, f"{TP}=4"),
        (DENSE, f"{TP}=4 {PP}=2 {GENERATION_TP}=2"),
        (DENSE, f"{ACTOR}.strategy=fsdp2"),
        (EXPERTS, f"{EP}=8 {GENERATION_TP}=4"),
        (EXPERTS, f"{EP}=4 {PP}=2 {GENERATION_TP}=2 {GENERATION_EP}=2"),
    ],
)
def test_the_switchs_peers_are_counted_as_its_real_plan_has_them(model, settings):
    job = job_of(model, 8, settings)
    transfers = plan_switch(job.actor.model, job.generation, 0, 8)
    assert switch_peers(job) == sum(receiver == 0 for _, receiver in transfers)
