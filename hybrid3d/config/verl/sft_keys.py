"""The names that verl's SFT trainer has for the schema's keys, and SFT's own defaults."""

from hybrid3d.config.keys import ACTOR, KEYS, full
from hybrid3d.config.verl.aliases import canonical
from hybrid3d.config.verl.other_keys import find_row

DEFAULTS = {
    "data.train_batch_size": 256,
    f"{ACTOR}.use_dynamic_bsz": True,
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": 4,
    "trainer.total_epochs": 4,
}
# verl's rate of 1e-3 wrecks a pretrained model. Adapters start at zero, and need a higher one.
WHOLE_MODEL_LR = 1e-5
LORA_LR = 1e-4
WHOLE_KEYS = {
    **dict.fromkeys(["engine", "engine.strategy"], "@strategy"),
    **dict.fromkeys(["optim", "model"], "model_engine"),  # They choose one of Hydra's groups.
    "data.use_dynamic_bsz": "@actor.use_dynamic_bsz",
    "data.max_token_len_per_gpu": "@actor.ppo_max_token_len_per_gpu",
    "data.micro_batch_size_per_gpu": "@actor.ppo_micro_batch_size_per_gpu",
    "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
}
SECTIONS = {
    "model": ["@model"],
    "optim": ["@actor.optim"],
    "checkpoint": ["@actor.checkpoint"],
    "profiler": ["global_profiler"],
    "engine": ["@actor.megatron", "@actor.fsdp_config"],
}


def renamed(key: str) -> str:
    """Return the name that one of the SFT trainer's keys has in verl's PPO trainer."""
    section, _, rest = key.partition(".")
    if key in WHOLE_KEYS or section not in SECTIONS:
        return full(WHOLE_KEYS[key]) if key in WHOLE_KEYS else key
    names = [f"{full(each)}.{rest}" for each in SECTIONS[section]]
    return max(names, key=lambda name: (canonical(name) in KEYS, bool(find_row(name))))
