"""Refuses settings that contradict the models."""

from collections.abc import Iterator

from hybrid3d.config import Config
from hybrid3d.config.keys import ROLLOUT, path_key
from hybrid3d.job.role import Role
from hybrid3d.models.hub import checkpoint_of
from hybrid3d.runs.folder import root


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


def models_in_the_output_folder(config: Config, roles: dict[str, Role]) -> Iterator[str]:
    """Yield a message for each model that is a checkpoint which the run may move or prune."""
    for name, role in roles.items() if not config.trainer.val_only else ():
        checkpoint = checkpoint_of(role.folder)
        if checkpoint and checkpoint.resolve().parent == root(config.trainer).resolve():
            yield (
                f"{path_key(name)} is a checkpoint of trainer.default_local_dir; give this run "
                "another folder or trainer.experiment_name"
            )
