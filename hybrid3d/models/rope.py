"""Reads a config's RoPE settings, and refuses those on which transformers and vLLM disagree."""

from math import inf
from typing import Any, NamedTuple

from hybrid3d.models.hf_config import HFConfig

# Each RoPE type's parameters besides rope_theta, with their defaults; None means required.
PARAMETERS: dict[str, dict[str, Any]] = {
    "default": {},
    "llama3": dict.fromkeys(
        ["factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"]
    ),
    "linear": {"factor": None},
    "yarn": {
        "factor": None,
        "original_max_position_embeddings": None,
        "beta_fast": 32,
        "beta_slow": 1,
        "attn_factor": 1,  # transformers ignores it; the trainer applies it, as vLLM does
    },
}
# Settings that only one of the libraries applies, and the value that has no effect.
FIXED = {
    "partial_rotary_factor": 1.0,
    "attention_factor": None,
    "rope_dim": None,
    "mrope_section": None,
    "xdrope_section": None,
    "use_fope": False,
    "full_attention": None,  # parameters for each type of layer
    "sliding_attention": None,
}
FIXED_IN_YARN = {"extrapolation_factor": 1, "apply_yarn_scaling": True, "is_deepseek_v4": False}
MSCALES = "mscale", "mscale_all_dim"


class RopeSupport(NamedTuple):
    """Says which RoPE settings transformers and vLLM compute alike for one model family."""

    types: tuple[str, ...] = tuple(PARAMETERS)
    yarn_mscales: bool = False  # they agree on mscale and mscale_all_dim, if both are given
    yarn_always_truncates: bool = False  # vLLM ignores truncate=false


USUAL_SUPPORT = RopeSupport()


def read_rope(config: HFConfig, support: RopeSupport = USUAL_SUPPORT) -> dict[str, Any]:
    """Return exactly the settings that determine a model's RoPE, with their defaults filled in."""
    old, new = (config.get(key) or {} for key in ("rope_scaling", "rope_parameters"))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        raise config.error("rope_scaling and rope_parameters must be objects")
    given = old or new
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in (kinds := support.types):
        raise config.error(f"rope type {kind!r} is not supported; use {', '.join(kinds)}")
    if given.get("type", kind) != kind:
        raise config.error(f"rope_type={kind!r} contradicts type={given['type']!r}")

    fixed = dict(FIXED)
    numbers = {"rope_theta": config.get("rope_theta", 1e4), **PARAMETERS[kind]}
    if kind == "yarn":
        fixed |= FIXED_IN_YARN | ({"truncate": True} if support.yarn_always_truncates else {})
        both_scales = support.yarn_mscales and all(map(given.get, MSCALES))
        (numbers if both_scales else fixed).update(dict.fromkeys(MSCALES))
    HFConfig(given, config.source).refuse_other_values(fixed)

    rope = {name: given.get(name, default) for name, default in numbers.items()}
    if (name := "original_max_position_embeddings") in rope:  # in transformers' order of priority
        rope[name] = config.get(name, given.get(name, config.get("max_position_embeddings")))
    for name, value in rope.items():
        if type(value) not in (int, float) or not 0 < value < inf:
            raise config.error(f"{name} must be a positive number (got {value!r})")
    if kind == "yarn":
        rope["truncate"] = bool(given.get("truncate", True))
    rope["rope_type"] = kind

    # Both libraries would drop rope_parameters whole, and so fall back to a rope_theta of 10,000.
    for name, value in new.items():
        if name in rope and value not in (rope[name], "default"):
            raise config.error(
                f"rope_scaling hides {name}={value!r} of rope_parameters; "
                "put all the settings in rope_parameters"
            )
    return rope


def max_positions(config: HFConfig, rope: dict[str, Any]) -> int:
    """Return the longest sequence that vLLM allows the model, once its RoPE scaling is applied."""
    positions = config.size("max_position_embeddings")
    if rope["rope_type"] in ("yarn", "linear"):
        return int(rope.get("original_max_position_embeddings", positions) * rope["factor"])
    return positions
