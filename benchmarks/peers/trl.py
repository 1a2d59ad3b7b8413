"""Time TRL's GRPOTrainer on one GPU: python -m benchmarks.peers.trl FOLDER"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import TrainerCallback
from transformers.image_utils import load_image

from benchmarks.peers import common
from benchmarks.peers.common import RESPONSES, WORKLOAD, Step, clock
from benchmarks.peers.trl_tuning import give_qwen3_5_flas_kernels, sweep
from hybrid3d.commands.bench.workloads import compute_score
from hybrid3d.models.families import read_model_spec


class Tuning(NamedTuple):
    """Holds the settings in which the workloads differ. All have steps of the same tokens."""

    micro_batch: int  # This counts sequences.
    cache_bytes: int = common.VLLM_CACHE_BYTES
    memory_share: float = common.VLLM_MEMORY_SHARE
    lora_rank: int = 0


TUNINGS = {
    "grpo-1.5b": Tuning(32),
    "grpo-qwen3.5-2b": Tuning(20, 20 * 2**30, 0.35),
    "lora-7b": Tuning(8, 14 * 2**30, 0.4, lora_rank=32),
}

# GRPOConfig cannot set these. Its limits are 4,096 batched tokens, and vLLM's default graph sizes.
VLLM_ARGUMENTS = {
    "dtype": "bfloat16",
    "max_num_batched_tokens": common.VLLM_BATCHED_TOKENS,
    "compilation_config": {"cudagraph_capture_sizes": common.VLLM_GRAPH_SIZES},
}

OUTPUT = {"logging_steps": 1, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}


def grpo_arguments(tuning: Tuning) -> dict[str, Any]:
    """Return GRPOConfig's arguments."""
    work = {
        "max_steps": common.TOTAL_STEPS,
        "num_generations": WORKLOAD.samples,
        "max_completion_length": WORKLOAD.response_tokens,
        "generation_kwargs": {"ignore_eos": True, "stop_token_ids": [], "detokenize": False},
        "beta": common.KL_COEF,
        "use_bias_correction_kl": False,  # This gives the KL gradient of hybrid3d and verl.
        "learning_rate": common.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "weight_decay": common.WEIGHT_DECAY,
    }
    speed = {
        "per_device_train_batch_size": tuning.micro_batch,
        "gradient_accumulation_steps": RESPONSES // tuning.micro_batch,
        "model_init_kwargs": {"dtype": "bfloat16", "attn_implementation": "sdpa"},
        "bf16": True,
        "optim": "adamw_torch_fused",
        "use_liger_kernel": True,
        "gradient_checkpointing": False,
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": common.VLLM_MAX_MODEL_LEN,
        "vllm_gpu_memory_utilization": tuning.memory_share,
        "vllm_importance_sampling_correction": False,  # It would need an old log-prob pass.
    }
    return work | speed | OUTPUT


def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [compute_score(message["content"]) for (message,) in completions]


def as_dataset(rows: list[dict[str, Any]]) -> Any:
    """Return the rows as TRL takes them. It puts a row's images before its text by itself."""
    from datasets import Dataset

    if "images" not in rows[0]:
        return Dataset.from_list(rows)
    for row in rows:
        (message,) = row["prompt"]
        message["content"] = message["content"].removeprefix("<image>")
    # TRL fetches the whole step's rows once for each micro-batch, and would decode them each time.
    decoded = lru_cache(maxsize=RESPONSES)(load_image)

    def with_pictures(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return batch | {"images": [list(map(decoded, paths)) for paths in batch["images"]]}

    return Dataset.from_list(rows).with_transform(with_pictures)


def build_trainer(
    folder: Path,
    name: str,
    tuning: Tuning,
    grpo_changes: dict[str, Any],
    vllm_changes: dict[str, Any],
) -> Any:
    """Write the model and prompts into `folder`, and build a trainer with vLLM in its process."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer
    from trl.generation import vllm_generation

    from hybrid3d.rollout.vllm.models import RECURRENT_ARGUMENTS, register_model_class

    model, rows = common.write_inputs(folder, name)
    grpo = grpo_arguments(tuning) | grpo_changes
    config = GRPOConfig(output_dir=str(folder / "trl-output"), **grpo)
    rank = tuning.lora_rank
    lora = LoraConfig(r=rank, lora_alpha=16, target_modules="all-linear") if rank else None
    llm = vllm_generation.LLM
    arguments = VLLM_ARGUMENTS | {"kv_cache_memory_bytes": tuning.cache_bytes} | vllm_changes
    if read_model_spec(model).recurrent:
        arguments |= RECURRENT_ARGUMENTS
        register_model_class("Qwen3_5ForCausalLM")
        give_qwen3_5_flas_kernels()
    with patch.object(vllm_generation, "LLM", lambda **own: llm(**own | arguments)):
        trainer = GRPOTrainer(
            str(model),
            reward_funcs=reward,
            args=config,
            train_dataset=as_dataset(rows),
            peft_config=lora,
        )
    if lora:  # PEFT makes its adapters in fp32, which is slower.
        for parameter in trainer.model.parameters():
            parameter.data = parameter.data.bfloat16()
    if trainer.ref_model is not None:  # TRL applies Liger's kernels to the policy alone.
        _apply_liger_kernel_to_instance(model=trainer.ref_model, fused_linear_cross_entropy=False)
    return trainer


class Recorder(TrainerCallback):
    """Times a trainer's steps and their phases, and collects the token counts that it logs."""

    def __init__(self, trainer: Any) -> None:
        self.steps: list[Step] = []
        self.phases: dict[str, float] = defaultdict(float)
        self.start = self.update_start = self.end = 0.0
        self.tokens_seen = 0
        engine = trainer.vllm_generation
        engine.sync_weights = self._timed(engine.sync_weights, "update_weights")
        engine.generate = self._timed(engine.generate, "gen")
        log_probs = trainer._get_per_token_logps_and_entropies
        ref_log_probs = self._timed(log_probs, "ref")
        trainer._get_per_token_logps_and_entropies = lambda *args, **kwargs: (
            log_probs if torch.is_grad_enabled() else ref_log_probs
        )(*args, **kwargs)

    def _timed(self, function: Callable[..., Any], phase: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = clock()
            result = function(*args, **kwargs)
            self.update_start = clock()  # The update follows the last of the timed phases.
            self.phases[phase] += self.update_start - start
            return result

        return call

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.end = clock()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.start, self.end = self.end, clock()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "grad_norm" not in logs:  # This is the summary after the last step.
            return
        phases = self.phases | {"update_actor": self.end - self.update_start}
        lengths = logs["completions/min_length"], logs["completions/max_length"]
        tokens = int(logs["num_tokens"]) - self.tokens_seen
        self.steps.append(Step(self.end - self.start, phases, tokens, lengths, logs["grad_norm"]))
        self.tokens_seen += tokens
        self.phases.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keep the model and prompts here")
    parser.add_argument("--workload", choices=TUNINGS, default=common.NAME)
    parser.add_argument("--micro-batch", type=int, help="in sequences")
    parser.add_argument("--sweep", type=int, nargs="+", default=[], help="sizes to time afterwards")
    options = parser.parse_args()
    name, tuning = options.workload, TUNINGS[options.workload]
    if options.micro_batch is not None:
        tuning = tuning._replace(micro_batch=options.micro_batch)
    if tuning.micro_batch < 1 or RESPONSES % tuning.micro_batch:
        parser.error(f"--micro-batch must divide the step's {RESPONSES} sequences")
    common.prepare_process()
    with common.stdout_to_stderr():
        trainer = build_trainer(options.folder.expanduser().resolve(), name, tuning, {}, {})
        trainer.add_callback(recorder := Recorder(trainer))
        trainer.train()
        swept = sweep(trainer, options.sweep) if options.sweep else {}
    result = common.summarize(recorder.steps) | {"update_s_by_micro_batch": swept}
    common.print_report("trl", result, workload=name, micro_batch=tuning.micro_batch)


if __name__ == "__main__":
    main()
