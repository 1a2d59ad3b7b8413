"""What FSDP adds to the runs of test_layouts: users' files, memory, prefetch and offload."""

import math
from collections import Counter

import pytest
import torch
from torch.profiler import profile

from hybrid3d.config import load_config
from hybrid3d.job.job import resolve
from tests import oracle, ranks, tiny
from tests.batches import batch_of, by_hand

AS_USERS_KNOW_IT = """\
actor_rollout_ref:
  strategy: fsdp2
  actor:
    fsdp_config: {tp_size: 4, pp_size: 2, forward_prefetch: true}
  rollout: {engine: vllm, tp_size: 4, gpu_memory_utilization: 0.65, max_num_batched_tokens: 4096}
  model: {use_remove_padding: true}
use_dynamic_bsz: true
ppo_max_token_len_per_gpu: 8192
log_prob_max_token_len_per_gpu: 16384
critic.ppo_max_token_len_per_gpu: 16384
enable_gradient_checkpointing: true
enable_activation_offload: true
entropy_from_logits_with_chunking: true
"""


@pytest.mark.ranks
def test_the_well_known_file_trains_with_ppo_on_eight_ranks(models, job, tmp_path):
    (path := tmp_path / "fsdp.yaml").write_text(AS_USERS_KNOW_IT)
    settings = [str(path), *job(models("qwen2"), algorithm__adv_estimator="gae")]
    config = load_config(settings, notices := [])
    assert not notices
    assert config.actor_rollout_ref.ref.log_prob_max_token_len_per_gpu == 16384
    results, plain = ranks.run(8, ranks.fit, settings), oracle.Run(config)
    for step in 1, 2:
        plain.step(tiny.read_lines(tmp_path / f"samples/{step}.jsonl"))
    for name in "actor", "critic":
        oracle.assert_same_gradients([r["gradients"][name] for r in results], plain.gradients[name])


def test_verls_spellings_reach_the_same_keys():
    given = [
        "actor_rollout_ref.actor.strategy=fsdp",
        "critic.model.fsdp_config={tp_size:2,fsdp_size:4,optimizer_offload:true}",
        "reward_model.model.fsdp_config.param_offload=true",
        "actor_rollout_ref.actor.fsdp_config.mixed_precision={param_dtype:bf16,reduce_dtype:bf16}",
    ]
    config = load_config(given, notices := [])
    assert "the strategies fsdp and fsdp1 run FSDP2" in notices
    critic = config.critic
    assert (critic.strategy, critic.fsdp_config.fsdp_size) == ("fsdp", 4)
    assert critic.megatron.optimizer_offload and critic.megatron.tensor_model_parallel_size == 2
    assert config.reward.reward_model.megatron.param_offload
    assert (config.model.dtype, config.actor.fsdp_config.reduce_dtype) == ("bfloat16", "bf16")
    load_config(["enable_activation_offload=true", *given[1:2]], notices := [])
    assert any("the strategy is megatron" in n and "fsdp_size" in n for n in notices)


def test_the_rest_of_a_verl_line_acts_or_is_reported(models, job):
    model = models("llama")
    idle = {
        "critic__fsdp__fsdp_size": 4,
        "critic__model__tokenizer_path": "${actor_rollout_ref.model.path}",
        "ref__model__path": model,
        "ref__fsdp_config__reduce_dtype": "bf16",
        "actor__fsdp_config__strategy": "fsdp2",
    }
    acting = {
        "algorithm__adv_estimator": "gae",
        "actor__strategy": "fsdp2",
        "actor__use_kl_loss": True,
        "actor__fsdp_config__fsdp_size": 2,
        "actor__optim__optimizer_impl": "torch.optim",
        "actor__ppo_micro_batch_size": 4,
        "critic__ppo_micro_batch_size": 4,
        "critic__forward_micro_batch_size": 6,
        "reward_model__enable": True,
        "reward_model__model__path": models("llama", classifier=True),
        "reward_model__micro_batch_size": 10,
        "reward_model__rule_weight": 1,
    }
    resolved = resolve(load_config(job(model, **acting, **idle), notices := []), 2)
    reported = ", ".join(text.partition("): ")[2] for text in notices + resolved.notices())
    expected = set(job(model, **idle)) - set(job(model))
    assert sorted(reported.split(", ")) == sorted(each.partition("=")[0] for each in expected)
    budgets = [resolved.roles[name].forward_budget for name in ("critic", "reward_model")]
    assert [budget.sequences for budget in budgets] == [3, 5]


def reserve_outside_the_block(world, overrides):
    from hybrid3d.rollout.vllm.engine import Engine

    asked, size = [], Engine.cache_bytes
    Engine.cache_bytes = lambda *given: asked.append(given[-1]) or size(*given)
    with ranks.trainer_for(world, overrides) as trainer:
        return asked[0] - ranks.manager(trainer.session).lent_weight_bytes


@pytest.mark.ranks
def test_the_cache_leaves_room_for_an_fsdp_critic_beside_a_megatron_actor(models, job):
    overrides = job(models("llama"), algorithm__adv_estimator="gae", critic__strategy="fsdp2")
    assert ranks.run(1, reserve_outside_the_block, overrides)[0] > 0


def backward(engine, samples=((9, 30),)):
    return engine.backward(
        batch_of(engine.world, by_hand(*samples)), lambda output, *_: output.sum()
    )


def held_bytes(world, overrides):
    """Of all storages that are alive, by what they hold."""
    engine, _ = ranks.engine_for(world, overrides)

    def size(tensors):
        storages = (getattr(t, "_local_tensor", t).untyped_storage() for t in tensors)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    with engine.updating():
        backward(engine)
        engine.step(1e-3)
        parameters = [p for stage in engine._stages for p in stage.parameters()]
        groups = [unit._get_fsdp_state()._fsdp_param_group for unit in engine._strategy._units]
        gathered = [t for group in groups for p in group.fsdp_params for t in p.all_gather_outputs]
        moments = [t[m] for *_, t in engine.optimizer.state() for m in ("exp_avg", "exp_avg_sq")]
        return size(parameters + gathered), size(p.grad for p in parameters), size(moments)


@pytest.mark.ranks
def test_parameters_gradients_and_optimizer_state_fall_as_one_over_dp(models, job):
    model = models("llama", vocab_size=128)
    whole = 4 * oracle.load(model).num_parameters()
    for dp in 1, 2, 4:
        held = ranks.run(dp, held_bytes, job(model, actor__strategy="fsdp2"))
        print(dp, held[0])
        assert set(held) == {(whole / dp, whole / dp, 2 * whole / dp)}


def products_before_each_gather(world, jobs):
    counts = []
    for overrides in jobs:
        engine, _ = ranks.engine_for(world, overrides)
        with profile() as trace:
            engine.forward(batch_of(engine.world, by_hand([9, 30])))
        events = sorted(trace.events(), key=lambda event: event.time_range.start)
        names = [e.name for e in events if e.name in ("aten::mm", "c10d::_allgather_base_")]
        counts.append([names[:i].count("aten::mm") for i, n in enumerate(names) if "gather" in n])
    return counts


@pytest.mark.ranks
def test_forward_prefetch_gathers_a_layer_before_the_one_ahead_of_it_computes(models, job):
    settings = {"actor__strategy": "fsdp2"}
    jobs = [
        job(models("llama"), actor__fsdp_config__forward_prefetch=on, **settings)
        for on in (False, True)
    ]
    plain, prefetched = ranks.run(2, products_before_each_gather, jobs)[0]
    assert plain == [0, 0, 4, 8]  # the embedding and head, then three layers of four products
    assert prefetched == [0, 0, 0, 4]


def collectives_of_an_update(world, overrides, micro_batches):
    """How many of each kind; a gather is named after the range that FSDP issues it in."""
    engine, _ = ranks.engine_for(world, [*overrides, "ppo_max_token_len_per_gpu=50"])
    with engine.updating(), profile() as trace:
        backward(engine, ([30] * micro_batches * engine.role.layout.dp, 1))
    counts = Counter()
    for event in trace.events():
        if event.name.startswith("FSDP::all_gather ") or event.name == "FSDP::all_gather":
            cause = event.cpu_parent.name.split()[0].removeprefix("FSDP::")
            counts["layer" if "layers" in event.name else "ends", cause] += 1
        counts["all-reduces"] += event.name == "c10d::allreduce_"
    return counts


@pytest.mark.ranks
@pytest.mark.parametrize("reshard", [True, False])
def test_what_stays_gathered_is_gathered_once_and_copies_are_summed_once(reshard, models, job):
    settings = f"{{fsdp_size:2,reshard_after_forward:{reshard}}}"
    overrides = job(models("llama"), actor__strategy="fsdp2", actor__fsdp_config=settings)
    one, four = (ranks.run(4, collectives_of_an_update, overrides, n)[0] for n in (1, 4))
    assert one["ends", "pre_forward"] == four["ends", "pre_forward"] == 1
    assert four["layer", "pre_forward"] == 3 * (4 if reshard else 1)
    assert one["all-reduces"] == four["all-reduces"] > 0


def summed_gradients(world, jobs):
    found = []
    for overrides in jobs:
        engine, _ = ranks.engine_for(world, overrides)
        with engine.updating():
            backward(engine)
            found.append(torch.cat([local.main_grad.flatten() for local in engine.param_shards]))
    return found


@pytest.mark.ranks
@pytest.mark.parametrize("shards", [1, 2])
def test_reduce_dtype_is_the_precision_of_the_sum_over_copies_or_shards(shards, models, job):
    settings = (f"{{fsdp_size:{shards},reduce_dtype:{dtype}}}" for dtype in ("fp32", "bf16"))
    jobs = [job(models("llama"), actor__strategy="fsdp2", actor__fsdp_config=s) for s in settings]
    exact, rounded = ranks.run(2, summed_gradients, jobs)[0]
    assert torch.equal(rounded, rounded.bfloat16().float())
    assert 0 < (rounded - exact).norm() < 0.01 * exact.norm()


@pytest.mark.ranks
def test_a_pipelines_backward_passes_all_prefetch(models, job):
    overrides = job(models("llama", num_hidden_layers=8), actor__strategy="fsdp2", pp=2)
    first, _, last, _ = ranks.run(4, collectives_of_an_update, overrides, 4)
    assert first["layer", "backward_prefetch"] >= 4 * 3  # nothing precedes a stage's last layer
    assert last["layer", "backward_prefetch"] == 4 * 4


def watch_copies():
    from hybrid3d.training import activation_offload as activations

    copies, make = [], activations._Saved.__init__

    def watched(saved, *arguments):
        make(saved, *arguments)
        copies.append(saved)

    activations._Saved.__init__ = watched
    return copies


def saved_on_the_device(world, jobs):
    """Live bytes at the end of the forward pass, less the host's copies, on a CPU."""
    from hybrid3d.commands.bench.memory import allocation_peak

    copies, results = watch_copies(), []
    for overrides in jobs:
        engine, _ = ranks.engine_for(world, overrides)
        with engine.updating(), allocation_peak(world.device) as peak:
            copies.clear()
            backward(engine, ([100] * 4,))
        results.append((peak(), sum(saved.size for saved in copies)))
        assert all(saved.bytes is None for saved in copies)
    return results


@pytest.mark.ranks
def test_activation_offload_moves_most_of_a_passs_memory(models, job):
    model, settings = models("llama", num_hidden_layers=7), {"actor__strategy": "fsdp2"}
    jobs = [job(model, model__enable_activation_offload=on, **settings) for on in (False, True)]
    ((plain_peak, none), (_, moved)), *_ = ranks.run(1, saved_on_the_device, jobs)
    assert none == 0 and moved > 0.6 * plain_peak


def kept_after_each_forward_pass(world, overrides):
    from hybrid3d.training import activation_offload as activations

    activations.WINDOWS["cpu"] = activations.WINDOWS["cuda"]
    (engine, _), copies, kept = ranks.engine_for(world, overrides), watch_copies(), []
    engine._stages[0].register_forward_hook(
        lambda *_: kept.append(sum(saved.bytes is not None for saved in copies))
    )
    with engine.updating():
        backward(engine, ([100] * 4, 1))
    return kept, len(copies)


@pytest.mark.ranks
def test_a_micro_batch_that_waits_in_the_pipeline_keeps_no_activation(models, job):
    settings = {"actor__strategy": "fsdp2", "model__enable_activation_offload": True}
    overrides = job(models("llama"), pp=2, actor__ppo_max_token_len_per_gpu=120, **settings)
    (first, copied), (last, _) = ranks.run(2, kept_after_each_forward_pass, overrides)
    assert first == [0] * 4 and copied and all(last)


def host_chunks_after_each_update(world, overrides):
    from hybrid3d.training import activation_offload as activations

    activations.CHUNK_BYTES = 10_000
    (engine, _), copies, found = ranks.engine_for(world, overrides), watch_copies(), []
    for micro_batches in 1, 4:
        with engine.updating():
            backward(engine, ([100] * micro_batches, 1))
        found.append((len(activations._HostMemory.spare), sum(saved.size for saved in copies)))
    return found


@pytest.mark.ranks
@pytest.mark.parametrize("recompute", [False, True])
def test_the_host_holds_one_micro_batchs_activations_and_no_more(recompute, models, job):
    settings = {"actor__strategy": "fsdp2", "model__enable_activation_offload": True}
    settings["model__enable_gradient_checkpointing"] = recompute
    overrides = job(models("llama"), actor__ppo_max_token_len_per_gpu=120, **settings)
    (((first, one_micro_batch), (later, _)),) = ranks.run(
        1, host_chunks_after_each_update, overrides
    )
    assert first == later == math.ceil(one_micro_batch / 10_000) > 1


@pytest.mark.parametrize("chunk_bytes", [1001, 2**20])
def test_offloaded_views_and_shared_storages_come_back_whole(chunk_bytes, monkeypatch):
    from hybrid3d.training import activation_offload as activations

    monkeypatch.setattr(activations, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(activations._HostMemory, "spare", [])

    def loss(x):
        a, b = (x * 2).chunk(2, dim=1)
        return (a.T.exp() @ b.sin() * b[:32, :].cos()).sum()

    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with activations.offloaded_activations(x.device, backward_is_next=True):
        offloaded = loss(x)
    assert torch.equal(torch.autograd.grad(offloaded, x)[0], torch.autograd.grad(loss(x), x)[0])
