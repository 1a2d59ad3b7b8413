"""Refuses settings that contradict the models."""

from collections.abc import Iterator
from pathlib import Path

from hybrid3d.config import Config
from hybrid3d.config.keys import ROLLOUT, path_key
from hybrid3d.config.schema import Trainer
from hybrid3d.job.decoding import fp8_cache_refusal, why_vllm_decodes
from hybrid3d.job.role import Role
from hybrid3d.runs.folder import root, step_of


def lengths_past_the_context(config: Config, roles: dict[str, Role]) -> Iterator[str]:
    """Yield a message for each model that has fewer positions than the length limits allow."""
    data, model_len = config.data, config.rollout.max_model_len
    together = data.max_prompt_length + data.max_response_length
    keys = "data.max_prompt_length + data.max_response_length"
    for name, role in roles.items():
        longest = model_len if name == "actor" else min(model_len, together)  # vLLM runs the actor.
        if name != "reward_model" and longest > (positions := role.model.max_positions):
            key = keys if longest == together else f"{ROLLOUT}.max_model_len"
            yield (
                f"{key if config.generates else 'data.max_length'} = {longest} is more than the "
                f"{name}'s {positions} positions"
            )


def fp8_cache_without_our_step(
    config: Config, roles: dict[str, Role], on_gpu: bool = False
) -> Iterator[str]:
    """Yield a message if the KV cache is to be in FP8, which only our decode step can read."""
    if not (config.generates and config.rollout.fp8_cache):
        return
    dtype = config.model.dtype or "bfloat16"
    if reason := why_vllm_decodes(config.rollout, roles["actor"].model, dtype, on_gpu):
        yield fp8_cache_refusal(reason)


def models_in_the_output_folder(trainer: Trainer, roles: dict[str, Role]) -> Iterator[str]:
    """Yield a message for each model that lies in a checkpoint which the run may move or prune."""
    if trainer.val_only:
        return
    output = root(trainer).resolve()
    for name, role in roles.items():
        folders = {path_key(name): role.folder, "lora_adapter_path": role.adapter_init.folder}
        for key, folder in folders.items():
            if folder and _is_in_a_checkpoint(folder.resolve(), output):
                yield (
                    f"{key} lies in a checkpoint of trainer.default_local_dir; give this run "
                    "another folder or trainer.experiment_name"
                )


def _is_in_a_checkpoint(folder: Path, output: Path) -> bool:
    enclosing = folder, *folder.parents
    return any(each.parent == output and step_of(each) is not None for each in enclosing)
