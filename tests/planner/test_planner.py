"""`hybrid3d plan`, the choices that it makes, the recipes, and verl's launch scripts."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings

from hybrid3d.cli import main
from hybrid3d.commands.bench.workloads import WORKLOADS, write_config
from hybrid3d.config import load_config
from hybrid3d.config.algorithms import BUILT_IN
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.models.families import describe
from hybrid3d.models.known import KNOWN
from hybrid3d.models.shards import training_shards
from hybrid3d.parallel_state.cluster import CARDS, GIB, Cluster
from hybrid3d.parallel_state.environment import Place
from hybrid3d.parallel_state.layout import GenerationLayout, Layout
from hybrid3d.planner import sizes
from hybrid3d.planner.load import load_of
from hybrid3d.planner.report import read_offline
from hybrid3d.planner.search import Search
from hybrid3d.ppo.advantages import ESTIMATORS
from hybrid3d.ppo.losses import POLICY_LOSSES
from hybrid3d.reshard.plan import plan_switch, received
from hybrid3d.runs.fallbacks import Fallbacks
from hybrid3d.startup.rank import plan_job
from tests import ROOT, gpus, tiny
from tests.layouts import LAYOUTS
from tests.reshard.random_jobs import jobs

RECIPES = sorted(p.stem for p in ROOT.glob("scripts/*.sh") if "#SBATCH" in p.read_text())
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
SEVEN_B = ["actor_rollout_ref.model.path=Qwen/Qwen2.5-7B", f"{ACTOR}.use_kl_loss=true"]


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert main(["plan", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@settings(max_examples=60)
@given(jobs())
def test_the_planners_counts_are_those_of_the_real_shards_and_transfers(job):
    model, generation = job
    for rank in range(generation.training.size):
        param_shards = training_shards(model, generation.training, rank)
        assert sizes.training_parameters(model, generation.training, rank).total == sum(
            s.size for s in param_shards
        )
        transfers = plan_switch(model, generation, rank, 8)
        assert sizes.lacking(model, generation, rank) == received(transfers, rank)


def test_the_planner_counts_distinct_layers_in_any_order():
    deepseek = describe({"model_type": "deepseek_v3"} | tiny.SHAPE | tiny.DEEPSEEK)
    dense, sparse = deepseek.layers[:2]
    attention = describe({"model_type": "qwen3"} | tiny.SHAPE).layers[0]
    model = replace(deepseek, layers=(sparse, dense, attention, sparse, dense))
    assert model.expert_layers == (0, 3)
    generation = GenerationLayout(2, layout := Layout(2, 1, (2, 3), ep=2))
    for rank in range(layout.size):
        shards = training_shards(model, layout, rank)
        assert sizes.training_parameters(model, layout, rank).total == sum(s.size for s in shards)
        transfers = plan_switch(model, generation, rank, 8)
        assert sizes.lacking(model, generation, rank) == received(transfers, rank)


def test_known_models_have_their_published_sizes():
    billions = [0.494, 1.54, 3.09, 7.62, 7.62, 14.77, 32.8, 72.7, 8.03, 70.6]
    billions += [0.596, 1.72, 4.02, 8.19, 14.8, 32.8, 30.5, 235, 671]
    billions += [
        1.88,
        26.9,
        34.66,
        106.85,
        20.9,
        0.135,
    ]  # without vision towers and prediction layers
    found = [sizes.whole_model(describe(config)) / 1e9 for config in KNOWN.values()]
    assert found == pytest.approx(billions, rel=0.004)


FEW = f"data.train_batch_size=16 {ACTOR}.ppo_mini_batch_size=16"
FSDP = "actor_rollout_ref.strategy=fsdp2"
FSDP_512 = f"{FEW} {FSDP} data.max_response_length=512 ppo_max_token_len_per_gpu=8192"
# Workload, overrides, and the GiB and seconds that were measured (docs/planning.md).
MEASURED = [
    ("grpo-1.5b", "", 66.6, 6.43),
    ("grpo-7b", "--gpu h200", 129.8, 23.17),
    ("ppo-1.5b", "", 71.2, 13.29),
    ("grpo-1.5b", FSDP, 64.4, 6.84),
    ("grpo-1.5b", FSDP_512, 49.3, 2.99),
    ("grpo-1.5b", f"{FSDP_512} enable_activation_offload=true", 35.0, 6.02),
    ("grpo-1.5b", f"{FSDP_512} enable_gradient_checkpointing=true", 34.6, 3.45),
    (
        "grpo-1.5b",
        f"{FEW} data.max_prompt_length=1024 data.max_response_length=128 "
        "algorithm.adv_estimator=rloo enable_gradient_checkpointing=true "
        f"{ACTOR}.megatron.optimizer_offload=true "
        "actor_rollout_ref.ref.megatron.param_offload=true",
        32.2,
        2.05,
    ),
    ("grpo-moe", "", 74.4, 3.57),
    ("grpo-qwen3.5-2b", "ppo_max_token_len_per_gpu=12288", 75.6, 12.48),
    ("lora-7b", "ppo_max_token_len_per_gpu=12288", 70.8, 20.77),
    ("128k-1.5b", "", 63.0, 22.75),
    (
        "vision-3b",
        "actor_rollout_ref.model.load_vision_tower=true --image-tokens 500 --response-tokens 256",
        73.7,
        29.45,
    ),
]


@pytest.mark.parametrize(("name", "more", "gib", "seconds"), MEASURED)
def test_estimates_stay_near_the_recorded_runs(name, more, gib, seconds, plan, tmp_path):
    write_config(tmp_path, WORKLOADS[name].shape)
    found = plan(*WORKLOADS[name].overrides(tmp_path, tmp_path, 3), *more.split())
    assert found["fits"] and not found["chosen"]
    peak = max(found["memory"][f"{phase}_bytes"] for phase in ("training", "generation"))
    assert peak / GIB == pytest.approx(gib, rel=0.1)
    assert found["seconds"]["step"] == pytest.approx(seconds, rel=0.25)


@pytest.mark.parametrize(("cp", "gib"), [(1, 24.27), (4, 6.26)])
def test_activations_at_128k_are_planned_as_they_were_measured(cp, gib, plan, tmp_path):
    write_config(tmp_path, "1.5b")
    layout = f"trainer.n_gpus_per_node={cp}", f"{ACTOR}.megatron.context_parallel_size={cp}"
    found = plan(*WORKLOADS["128k-1.5b"].overrides(tmp_path, tmp_path, 1), *layout)
    activations = found["memory"]["phases"]["actor update"]["activations"]
    assert activations / GIB == pytest.approx(gib, rel=0.1)


def test_the_defaults_on_one_gpu_are_planned_as_they_were_measured(plan):
    model = "actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B"
    found = plan(model, "--gpus-per-node", 1, "--prompt-tokens", 64)
    assert [setting.partition("=")[2] for setting in found["chosen"]] == ["10240", "10240"]
    assert found["memory"]["generation_bytes"] / GIB == pytest.approx(73.8, rel=0.1)
    assert found["seconds"]["step"] == pytest.approx(31.55, rel=0.25)


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_fits_the_cluster_that_its_script_asks_for(name, plan):
    found, trainer = plan(path := ROOT / f"configs/{name}.yaml"), load_config([str(path)]).trainer
    assert found["fits"] and not found["chosen"]
    script = (ROOT / f"scripts/{name}.sh").read_text()
    assert f"--nodes={trainer.nnodes} --gpus-per-node={trainer.n_gpus_per_node} " in script


def test_a_recipes_script_plans_offline_from_a_spooled_copy(tmp_path):
    assert len(RECIPES) == 18
    (copy := tmp_path / "slurm_script").write_bytes((ROOT / "scripts/llama3-70b.sh").read_bytes())
    env = os.environ | {"SLURM_SUBMIT_DIR": str(ROOT), "HF_HUB_OFFLINE": "1"}
    command = ["bash", copy, "--plan", "--json", "trainer.experiment_name=a b"]
    found = json.loads(subprocess.check_output(command, env=env))
    assert found["generation_groups"][:2] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    model = 2 * 70.55e9
    assert found["switch"]["bytes_received_max"] / model == pytest.approx(1 / 4 - 1 / 32, abs=0.002)
    assert found["switch"]["bytes_received_full_gather"] / model == pytest.approx(0.97, abs=0.002)


def test_what_is_left_out_is_chosen_and_what_is_set_stays(plan):
    free = plan(*SEVEN_B)
    assert free["fits"] and free["chosen"]
    assert plan(*SEVEN_B, f"{ACTOR}.megatron.pipeline_model_parallel_size=auto") == free
    assert plan(*SEVEN_B, *free["chosen"])["seconds"] == free["seconds"]
    fixed = plan(*SEVEN_B, f"{ACTOR}.megatron.pipeline_model_parallel_size=1")
    assert fixed["fits"] and not any(f"{ACTOR}.megatron.pipeline" in x for x in fixed["chosen"])

    ranked = plan(*SEVEN_B, "--search", "--gpus-per-node=4", "--gpu=H200")["search"]
    fitting = [each["step_seconds"] for each in ranked if each["fits"]]
    assert len(fitting) > 3 and fitting == sorted(fitting)


def test_the_search_leaves_enough_ranks_for_a_cp_that_is_set():
    settings = ["actor_rollout_ref.model.path=Qwen/Qwen3-30B-A3B", "algorithm.adv_estimator=grpo"]
    settings += [f"{ACTOR}.strategy=fsdp2", f"{ACTOR}.ulysses_sequence_parallel_size=8"]
    config = load_config([*settings, f"{ROLLOUT}.n=8"])
    search = Search(config, Cluster(CARDS["h100"], 32, 8, 2**41), load_of(config), read_offline)
    assert {search.job_with(each).actor.layout.cp for each, _ in search.ranked()} == {8}


def test_the_search_changes_neither_its_config_nor_the_jobs_that_it_has_returned():
    config = load_config(SEVEN_B)
    search = Search(config, Cluster(CARDS["h100"], 8, 8), load_of(config), read_offline)
    job, chosen = search.choose()
    as_chosen = job.config.model_dump()
    assert chosen and as_chosen != config.model_dump()
    search.ranked()
    assert config.model_dump() == load_config(SEVEN_B).model_dump()
    assert job.config.model_dump() == as_chosen
    assert job.actor.training is job.config.actor and job.config.spelt == config.spelt


def test_fallbacks_change_only_the_jobs_own_config(tmp_path):
    sizes = f"{ACTOR}.megatron.tensor_model_parallel_size=2", f"{ROLLOUT}.tp_size=1"
    config = load_config([*SEVEN_B, *sizes, f"trainer.default_local_dir={tmp_path}"])
    Fallbacks(config).record("logprob_mismatch", "a fault")
    before = config.model_dump()
    assert resolve(config, 2, read_offline).config.rollout.tensor_model_parallel_size == 2
    assert config.model_dump() == before


def test_a_dense_reward_model_does_not_rule_out_expert_parallelism(plan):
    judge = "reward_model={enable:true,model_path:Qwen/Qwen2.5-1.5B}"
    given = "actor_rollout_ref.model.path=Qwen/Qwen3-30B-A3B", "algorithm.adv_estimator=grpo", judge
    ranked = plan(*given, f"{ROLLOUT}.tp_size=4", "--search")["search"]
    assert any("expert_model_parallel_size" in " ".join(each["overrides"]) for each in ranked)


def test_a_job_that_does_not_fit_is_told_what_to_change(plan):
    given = [*SEVEN_B, "algorithm.adv_estimator=grpo", "ppo_max_token_len_per_gpu=32768"]
    given.append(
        f"{ACTOR}.megatron={{tensor_model_parallel_size:2,pipeline_model_parallel_size:1}}"
    )
    found = plan(*given)
    assert not found["fits"]
    (advice,) = (text for text in found["advice"] if "checkpointing" in text)
    assert plan(*given, advice.removeprefix("set "))["fits"]


def test_host_memory_follows_a_ranks_share_of_the_batch_and_counts_in_whether_it_fits(plan):
    given = [ROOT / "configs/qwen3-30b-a3b.yaml", "data.train_batch_size=512", f"{ROLLOUT}.n=16"]
    given += ["data.max_response_length=7680", "data.max_prompt_length=512"]
    given += [f"{ACTOR}.ppo_max_token_len_per_gpu=8192", "enable_gradient_checkpointing=true"]
    replay, routing = f"{ACTOR}.router_replay.mode=R3", 512 * 16 * 8192 * 768
    without, two, four = (
        plan(*given, *more)["memory"]
        for more in ([f"{ACTOR}.router_replay.mode=disabled"], [replay], [replay, "--nodes=4"])
    )
    # A node's ranks own half of it, and compute on all of one stage's layers, which is held twice.
    assert two["host_bytes"] - without["host_bytes"] == pytest.approx(1.5 * routing, rel=1e-3)
    assert four["host_parts"]["batch"] / two["host_parts"]["batch"] == pytest.approx(0.5, abs=0.01)
    assert two["host_bytes"] == sum(two["host_parts"].values())
    needed = two["host_bytes"] // GIB
    roomy, tight = (plan(*given, replay, "--host-memory", needed + more) for more in (1, 0))
    assert roomy["fits"] and not tight["fits"] and tight["chosen"] == roomy["chosen"]
    assert any("lower data.train_batch_size" in advice for advice in tight["advice"])


@pytest.mark.parametrize(
    ("more", "part", "bytes_per_parameter"),
    [
        ([f"{ACTOR}.megatron.optimizer_offload=true"], "offload", 12),
        (["actor_rollout_ref.ref.megatron.param_offload=true"], "offload", 2 * 8),
        ([FSDP, f"{ACTOR}.fsdp_config.offload_policy=true"], "offload", 12),
        ([], "checkpoint", 4),
        ([f"{ACTOR}.checkpoint.async_save=true"], "checkpoint", 12),
    ],
)
def test_offloads_and_checkpoints_count_as_host_memory(more, part, bytes_per_parameter, plan):
    given = "actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B", "algorithm.adv_estimator=grpo"
    parts = plan(*given, f"{ACTOR}.use_kl_loss=true", *more)["memory"]["host_parts"]
    assert parts.keys() == {"processes", "batch", "checkpoint", part}
    assert parts[part] == pytest.approx(1.544e9 * bytes_per_parameter, rel=0.01)


def test_the_search_offloads_no_more_than_the_host_can_hold(plan):
    given = *SEVEN_B, "--gpus-per-node=4"
    roomy = plan(*given)
    assert roomy["fits"] and roomy["memory"]["host_parts"]["offload"]
    tight = plan(*given, "--host-memory", roomy["memory"]["host_bytes"] // GIB)
    assert tight["fits"] and tight["memory"]["host_bytes"] < roomy["memory"]["host_bytes"]


@pytest.fixture
def eight_h100s(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2048 * GIB))
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    gpus.install(monkeypatch, [gpus.H100] * 8)
    write_config(tmp_path, "7b")

    def start(ranks, *more):
        config = load_config([f"actor_rollout_ref.model.path={tmp_path}", *more])
        return plan_job(config, Place(0, ranks, 0, ranks), notices := []), notices

    return start


def test_a_job_that_may_not_fit_gets_no_offload_that_its_fullest_phase_gains_nothing_from(
    eight_h100s,
):
    settings = "algorithm.adv_estimator=grpo", f"{ACTOR}.use_kl_loss=true"
    _, (chosen, warning) = eight_h100s(8, *settings, f"{ACTOR}.ppo_micro_batch_size_per_gpu=1024")
    assert "may not fit" in warning
    assert "ref.megatron.param_offload=true" in chosen
    assert "optimizer_offload" not in chosen


def test_training_chooses_warns_or_refuses_before_it_loads_weights(eight_h100s, monkeypatch):
    job, (notice,) = eight_h100s(8)
    assert job.actor.layout.dp < 8 and notice.startswith("chosen to fit")
    assert job.roles["critic"].layout == job.actor.layout
    assert "may not fit" in eight_h100s(8, f"{ACTOR}.ppo_micro_batch_size_per_gpu=256")[1][-1]
    with pytest.raises(InputError, match=r"does not fit.*more than 1 GPUs"):
        eight_h100s(1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    assert eight_h100s(8)[0].actor.layout == job.actor.layout
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert eight_h100s(8)[0].actor.layout.dp == 8


def test_training_warns_when_slurm_grants_too_little_host_memory(eight_h100s, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    roomy, notices = eight_h100s(8)
    assert not any("host memory" in notice for notice in notices)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "16384")
    tight, notices = eight_h100s(8)
    assert "of a node's 16 in host memory" in notices[-1] and tight.roles == roomy.roles


def test_a_restart_after_running_out_of_memory_only_ever_takes_less(eight_h100s, tmp_path):
    output = f"trainer.default_local_dir={tmp_path}"
    first, notices = eight_h100s(8, output)
    for _ in range(8):
        first.fallbacks.record("out_of_memory", "a fault")
        again, same_notices = eight_h100s(8, output)
        assert (again.roles, same_notices) == (first.roles, notices)
        assert again.fallbacks.budget_scale == first.fallbacks.budget_scale < 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_small_job_starts_on_gpus_as_it_was_given(layout, eight_h100s, models, job):
    size, family, shape, given = LAYOUTS[layout]
    overrides = job(models(family, **shape), algorithm__adv_estimator="gae", **given)
    planned, notices = eight_h100s(size, *overrides)
    assert not notices and planned.generation == resolve(load_config(overrides), size).generation


VERL_SCRIPT = """
--config-path=config --config-name=ppo_megatron_trainer.yaml algorithm.adv_estimator=grpo
data.train_files=['/a/train.parquet','/b/train.parquet'] data.val_files=/a/test.parquet
data.train_batch_size=1024 data.max_prompt_length=1024 data.max_response_length=1024
data.filter_overlong_prompts=True data.truncation='error' data.return_raw_chat=True
@model.path=Qwen/Qwen2.5-7B-Instruct @model.use_remove_padding=True @model.use_liger=True
@model.enable_gradient_checkpointing=True @model.use_fused_kernels=True @model.use_shm=False
@actor.optim.lr=1e-6 @actor.optim.lr_warmup_steps=10 @actor.ppo_mini_batch_size=256
@actor.ppo_micro_batch_size_per_gpu=4 @actor.use_kl_loss=True @actor.kl_loss_type=low_var_kl
@actor.entropy_coeff=0 @actor.ulysses_sequence_parallel_size=2 @actor.use_torch_compile=False
@actor.megatron.pipeline_model_parallel_size=2 @actor.megatron.tensor_model_parallel_size=2
@actor.megatron.virtual_pipeline_model_parallel_size=null @actor.megatron.context_parallel_size=1
@actor.megatron.param_offload=True @actor.megatron.grad_offload=True
@actor.megatron.use_mbridge=True
+@actor.megatron.override_transformer_config.recompute_granularity=full
+@actor.optim.override_optimizer_config.optimizer_cpu_offload=True
@actor.checkpoint.save_contents=[model,optimizer,extra]
@actor.fsdp_config.wrap_policy.min_num_params=0
@rollout.name=vllm @rollout.mode=async @rollout.load_format=safetensors @rollout.n=5
@rollout.log_prob_micro_batch_size_per_gpu=4 @rollout.tensor_model_parallel_size=2
@rollout.gpu_memory_utilization=0.6 @rollout.free_cache_engine=True @rollout.layered_summon=True
@rollout.max_num_batched_tokens=${data.max_prompt_length} @rollout.agent.num_workers=8
@ref.log_prob_micro_batch_size_per_gpu=4 @ref.fsdp_config.param_offload=True
algorithm.use_kl_in_reward=False trainer.critic_warmup=0 trainer.logger=["console","wandb"]
reward_model.enable=False reward_model.use_reward_loop=True global_profiler.tool=null
trainer.project_name=verl_grpo trainer.n_gpus_per_node=8 trainer.nnodes=1 trainer.save_freq=20
@actor.tis_imp_ratio_cap=-1 @actor.calculate_entropy=False @rollout.skip_rollout=False
+@actor.megatron.override_transformer_config={moe_router_dtype:fp32,moe_enable_deepep:true}
trainer.max_actor_ckpt_to_keep=2 ++trainer.resume_mode=auto ray_kwargs.ray_init.num_cpus=8
"""


def test_a_verl_script_plans_unchanged_and_each_idle_key_is_listed_once(capsys):
    assert main(["plan", *VERL_SCRIPT.replace("@", "actor_rollout_ref.").split()]) == 0
    printed, notices = capsys.readouterr()
    assert "TP2 x PP2 (layers 14+14) x DP2" in printed and "\nfits" in printed
    for key in "use_liger", "ulysses", "num_cpus", "save_contents":
        assert notices.count(key) == 1
    assert notices.count("moe_enable_deepep") == 1 and "moe_router_dtype" not in notices
    assert "kl_loss" not in notices and "wandb" not in notices


def test_a_plan_knows_the_estimators_and_losses_that_training_has(plan, capsys):
    assert [set(names) for names in BUILT_IN.values()] == [set(ESTIMATORS), set(POLICY_LOSSES)]
    for wrong in (
        "algorithm.adv_estimator=GAE",
        "algorithm.adv_estimator=grpo.",
        "--response-tokens=513",
    ):
        with pytest.raises(SystemExit, match="2"):
            plan(*SEVEN_B, wrong)
        assert wrong.partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    "wrong",
    [f"{ACTOR}.fsdp_config.tp_size=3", f"{ROLLOUT}.tp_size=8", f"{ACTOR}.grad_clip=-1"],
)
def test_an_error_names_a_key_as_it_was_written(wrong, plan, capsys):
    with pytest.raises(SystemExit, match="2"):
        plan(*SEVEN_B, wrong)
    assert f"error: {wrong.partition('=')[0]}" in capsys.readouterr().err


def test_hydras_config_name_and_defaults(tmp_path):
    (tmp_path / "base.yaml").write_text("defaults: [ppo_trainer]\ndata: {seed: 5, shuffle: false}")
    (tmp_path / "mine.yaml").write_text(
        "hydra:\n  searchpath: [file://verl/trainer/config]\n"
        "defaults:\n  - base\n  - _self_\ndata: {seed: 6}\n"
    )
    for flags in ["-cp", str(tmp_path), "-cn", "mine"], [str(tmp_path / "mine.yaml")]:
        config = load_config([*flags, "data.train_batch_size=3"], notices := [])
        assert (config.data.seed, config.data.shuffle, config.actor.strategy) == (6, False, "fsdp2")
        assert not notices
    (tmp_path / "ppo_trainer.yaml").write_text("defaults: [ppo_trainer]\ndata: {seed: 7}")
    assert load_config(["-cp", str(tmp_path), "-cn", "ppo_trainer"]).data.seed == 7
    (tmp_path / "base.yaml").write_text("defaults: [mine]")
    (tmp_path / "group.yaml").write_text("defaults: [{actor@actor_rollout_ref.actor: dp_actor}]")
    for name, message in ("mine", "back to itself"), ("group", "groups"), ("gone", "gone.yaml"):
        with pytest.raises(InputError, match=message):
            load_config([f"--config-dir={tmp_path}", f"--config-name={name}"])
    with pytest.raises(InputError, match="unknown option --multirun"):
        load_config(["--multirun"])


def test_init_writes_a_template_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["init", "quickstart"]) == 0
    assert Path("quickstart.yaml").read_text() == (ROOT / "configs/quickstart.yaml").read_text()
    Path("quickstart.yaml").write_text("edited")
    with pytest.raises(SystemExit, match="2"):
        main(["init", "quickstart"])
    assert Path("quickstart.yaml").read_text() == "edited"
