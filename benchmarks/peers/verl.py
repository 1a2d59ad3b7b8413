"""Time verl on grpo-1.5b, on one GPU: python -m benchmarks.peers.verl FOLDER [key=value ...]

Any further arguments are Hydra overrides of verl's config, and take precedence over the script's.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.peers import common, kernels
from benchmarks.peers.common import SEQUENCE_TOKENS, WORKLOAD, Step
from hybrid3d.commands.bench import workloads

PLUGIN = "benchmarks.peers.verl_plugin"
AGENT_LOOPS = Path(__file__).with_name("verl_agent.yaml")
MODEL, ACTOR, REF, ROLLOUT = (
    f"actor_rollout_ref.{name}" for name in ("model", "actor", "ref", "rollout")
)
PHASES = "gen", "old_log_prob", "ref", "adv", "update_actor", "update_weights"

TUNING = [
    f"{MODEL}.external_lib={PLUGIN}",
    f"+{MODEL}.override_config.attn_implementation={kernels.ATTENTION}",
    f"{MODEL}.use_remove_padding=true",
    f"{MODEL}.use_liger=true",
    f"{MODEL}.enable_gradient_checkpointing=false",
    f"{ACTOR}.strategy=fsdp2",
    f"{ACTOR}.fsdp_config.reshard_after_forward=false",
    f"{ACTOR}.optim.override_optimizer_config={{fused:true}}",
    # verl offloads every forward-only model. Any other model must have an optimizer's config.
    f"{REF}.fsdp_config.forward_only=false",
    f"+{REF}.optim._target_=verl.workers.config.FSDPOptimizerConfig",
    f"{ROLLOUT}.name=vllm",
    f"{ROLLOUT}.tensor_model_parallel_size=1",
    f"{ROLLOUT}.free_cache_engine=false",
    f"{ROLLOUT}.max_num_seqs={common.RESPONSES}",
    f"{ROLLOUT}.max_model_len={common.VLLM_MAX_MODEL_LEN}",
    f"{ROLLOUT}.max_num_batched_tokens={common.VLLM_BATCHED_TOKENS}",
    f"{ROLLOUT}.cudagraph_capture_sizes={common.VLLM_GRAPH_SIZES}",
    f"{ROLLOUT}.gpu_memory_utilization={common.VLLM_MEMORY_SHARE}",
    f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes={common.VLLM_CACHE_BYTES}",
    f"trainer.v1.sampler.custom_sampler.path=pkg://{PLUGIN}",
    "trainer.v1.sampler.custom_sampler.name=replay_buffer",
    "data.dataloader_num_workers=0",
]
UNFUSED_HEAD = [
    f"{ACTOR}.ppo_micro_batch_size_per_gpu=32",
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=64",
    f"{REF}.log_prob_micro_batch_size_per_gpu=64",
]
FUSED_HEAD = [
    f"{MODEL}.use_fused_kernels=true",
    f"{MODEL}.fused_kernel_options.impl_backend=triton",
    f"{ACTOR}.use_dynamic_bsz=true",
    f"{ACTOR}.ppo_max_token_len_per_gpu={32 * SEQUENCE_TOKENS}",
    f"{ROLLOUT}.log_prob_max_token_len_per_gpu={80 * SEQUENCE_TOKENS}",
    f"{REF}.log_prob_max_token_len_per_gpu={80 * SEQUENCE_TOKENS}",
    f"{REF}.fsdp_config.model_dtype=bf16",
]
# With one update per batch PPO's ratio is 1, so its gradient is that of the plain policy gradient
# loss, "gpg". That loss ignores the old log-probs, which bypass mode takes from vLLM.
BYPASS = [
    "algorithm.rollout_correction.bypass_mode=true",
    f"{ROLLOUT}.calculate_log_probs=true",
    f"{ACTOR}.policy_loss.loss_mode=gpg",
]
OLD_LOG_PROBS = [f"{ROLLOUT}.calculate_log_probs=false"]
EPISODE_TOKENS = 4 * 128 + 3 * 32  # An episode has four turns, and three replies.
AGENTS = [
    f"data.max_response_length={EPISODE_TOKENS}",
    "data.shuffle=false",  # A row's index chooses how long its tools sleep.
    f"{ROLLOUT}.agent.agent_loop_config_path='{AGENT_LOOPS}'",
    f"{ROLLOUT}.agent.default_agent_loop=sleeper",
    f"{ROLLOUT}.multi_turn.max_assistant_turns=4",
    f"{ROLLOUT}.max_model_len=1024",
    f"{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes={2 * common.VLLM_CACHE_BYTES}",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu=10",
    f"{REF}.log_prob_micro_batch_size_per_gpu=20",
]
LOCAL_RAY = [
    "+ray_kwargs.ray_init.address=local",
    "+ray_kwargs.ray_init._node_ip_address=127.0.0.1",
    "+ray_kwargs.ray_init.include_dashboard=false",
    "ray_kwargs.ray_init.num_cpus=32",  # verl's actors each reserve a core, however idle they are.
]


def workload_overrides(workload: workloads.Workload, model: Path, prompts: Path) -> list[str]:
    """Return the overrides that define the work, as opposed to how fast it is done."""
    return [
        f"{MODEL}.path='{model}'",
        f"data.train_files='{prompts}'",
        f"data.val_files='{prompts}'",  # verl loads this even if it never validates.
        f"data.train_batch_size={workload.prompts}",
        f"data.max_prompt_length={workload.prompt_tokens}",
        f"data.max_response_length={workload.response_tokens}",
        f"{ROLLOUT}.n={workload.samples}",
        f"{ROLLOUT}.ignore_eos=true",
        f"reward.custom_reward_function.path=pkg://{workloads.__name__}",
        "algorithm.adv_estimator=grpo",
        f"{ACTOR}.ppo_mini_batch_size={workload.prompts}",
        f"{ACTOR}.use_kl_loss=true",
        f"{ACTOR}.kl_loss_coef={common.KL_COEF}",
        f"{ACTOR}.optim.lr={common.LEARNING_RATE}",
        f"{ACTOR}.optim.weight_decay={common.WEIGHT_DECAY}",
        f"trainer.total_training_steps={common.TOTAL_STEPS}",
        "trainer.n_gpus_per_node=1",
        "trainer.val_before_train=false",
        "trainer.resume_mode=disable",
        "trainer.logger=[console,file]",
    ]


def write_prompts(folder: Path, rows: list[dict[str, Any]]) -> Path:
    """Write the rows with the columns that verl requires, and return their file."""
    prompts = folder / "verl-prompts.parquet"
    required = {"data_source": common.NAME, "reward_model": {"ground_truth": ""}}
    rows = [row | required | {"extra_info": {"index": index}} for index, row in enumerate(rows)]
    pq.write_table(pa.Table.from_pylist(rows), prompts)
    return prompts


def compose_config(overrides: list[str]) -> Any:
    """Return verl's config with these overrides, of which later ones take precedence."""
    from hydra import compose, initialize_config_module

    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", overrides)


def configure(
    folder: Path, fused_head: bool, bypass: bool, agents: bool, overrides: list[str]
) -> Any:
    """Write the model and prompts into `folder`, and compose verl's config for them."""
    model, rows = common.write_inputs(folder)
    settings = workload_overrides(WORKLOAD, model, write_prompts(folder, rows)) + TUNING + LOCAL_RAY
    settings += FUSED_HEAD if fused_head else UNFUSED_HEAD
    settings += BYPASS if bypass else OLD_LOG_PROBS
    settings += AGENTS if agents else []
    return compose_config(settings + overrides)


def train(config: Any, log: Path) -> None:
    """Run verl's trainer on a Ray cluster of its own, and have it write its metrics to `log`."""
    checkout = str(Path(__file__).resolve().parents[2])  # The workers import the plugin from here.
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")])),
        VERL_FILE_LOGGER_PATH=str(log),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Otherwise Ray replaces the loopback address.
    )
    import ray
    from ray._private.node import Node
    from verl.trainer.main_ppo import main as main_ppo

    # Even without a dashboard Ray starts its API server, which queries cloud metadata services.
    Node.start_api_server = lambda *_, **__: None
    log.unlink(missing_ok=True)
    try:
        main_ppo(config)
    finally:
        ray.shutdown()


def read_steps(log: Path) -> list[Step]:
    """Read the training steps from the output of verl's file logger."""
    rows = (json.loads(line)["data"] for line in log.read_text().splitlines())
    return [
        Step(
            seconds=row["timing_s/step"],
            phases={name: row[key] for name in PHASES if (key := f"timing_s/{name}") in row},
            tokens=row["perf/total_num_tokens"],
            response_tokens=(row["response_length/min"], row["response_length/max"]),
            grad_norm=row["actor/grad_norm"],
        )
        for row in rows
        if "timing_s/step" in row
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keep the model, prompts and metrics here")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument(
        "--fused-head", action="store_true", help="use verl's Triton head and dynamic batches"
    )
    parser.add_argument("--bypass", action="store_true", help="take old log-probs from vLLM")
    parser.add_argument("--agents", action="store_true", help="run agent-1.5b's episodes")
    settings = vars(parser.parse_intermixed_args())
    folder = settings.pop("folder").expanduser().resolve()
    log = folder / "verl-metrics.jsonl"
    common.prepare_process()
    with common.stdout_to_stderr():
        train(configure(folder, **settings), log)
    if settings["agents"]:
        result = common.summarize(read_steps(log), EPISODE_TOKENS) | {"workload": "agent-1.5b"}
    else:
        result = common.summarize(read_steps(log))
    common.print_report("verl", result, attention=kernels.ATTENTION_KERNEL, **settings)


if __name__ == "__main__":
    main()
