"""Reading a config's rotary embedding (RoPE), which transformers and vLLM must compute alike."""

from math import inf
from typing import Any

from hybrid3d.errors import InputError

# What each type's function depends on besides rope_theta, with the default; None if there is none.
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
MSCALES = "mscale", "mscale_all_dim"  # they agree only in DeepSeek, and only if both are given


def read_rope(config: dict[str, Any], source: str) -> dict[str, Any]:
    """Return all that determines the RoPE function, with defaults filled in, and nothing else."""
    deepseek = config["model_type"] == "deepseek_v3"
    old, new = (config.get(key) or {} for key in ("rope_scaling", "rope_parameters"))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        raise InputError(f"{source}: rope_scaling and rope_parameters must be objects")
    given = old or new
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in (kinds := ("default", "yarn") if deepseek else tuple(PARAMETERS)):
        raise InputError(f"{source}: rope type {kind!r} is not supported; use {', '.join(kinds)}")
    if given.get("type", kind) != kind:
        raise InputError(f"{source}: rope_type={kind!r} contradicts type={given['type']!r}")

    fixed = dict(FIXED)
    numbers = {"rope_theta": config.get("rope_theta", 1e4), **PARAMETERS[kind]}
    if kind == "yarn":
        fixed |= FIXED_IN_YARN | ({"truncate": True} if deepseek else {})
        both_scales = deepseek and all(map(given.get, MSCALES))
        (numbers if both_scales else fixed).update(dict.fromkeys(MSCALES))
    refuse_other_values(given, fixed, source)

    rope = {name: given.get(name, default) for name, default in numbers.items()}
    if (name := "original_max_position_embeddings") in rope:  # in transformers' order of priority
        rope[name] = config.get(name, given.get(name, config["max_position_embeddings"]))
    for name, value in rope.items():
        if type(value) not in (int, float) or not 0 < value < inf:
            raise InputError(f"{source}: {name} must be a positive number (got {value!r})")
    if kind == "yarn":
        rope["truncate"] = bool(given.get("truncate", True))
    rope["rope_type"] = kind

    # Both libraries would drop rope_parameters whole, and so fall back to a rope_theta of 10,000.
    for name, value in new.items():
        if name in rope and value not in (rope[name], "default"):
            raise InputError(
                f"{source}: rope_scaling hides {name}={value!r} of rope_parameters; "
                "put all the settings in rope_parameters"
            )
    return rope


def refuse_other_values(settings: dict[str, Any], fixed: dict[str, Any], source: str) -> None:
    """Refuse a setting that differs from its only supported value."""
    for name, supported in fixed.items():
        value = settings.get(name, supported)
        unset = value is None and supported is not True  # the libraries read a null flag as false
        if value != supported and not unset:
            raise InputError(f"{source}: {name}={value!r:.200} is not supported")
