"""Reads a config's RoPE settings, and refuses those on which transformers and vLLM disagree."""

from math import inf, isclose, log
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
        "attn_factor": 1,  # It scales the usual attention_factor. transformers ignores it.
    },
}
# Settings that only one of the libraries applies, and the value that has no effect.
FIXED = {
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
    partial: bool = False  # both apply partial_rotary_factor


class RopeConfig(NamedTuple):
    """Determines a RoPE function."""

    rotary_dim: int  # the leading dimensions of a head that it rotates
    settings: tuple[tuple[str, Any], ...]  # `rope_parameters`, sorted and with their defaults


USUAL_SUPPORT = RopeSupport()


def read_rope(config: HFConfig, head_dim: int, support: RopeSupport = USUAL_SUPPORT) -> RopeConfig:
    """Return the RoPE of a model whose heads have `head_dim` dimensions."""
    settings = _read_settings(config, support)
    rotary_dim = int(head_dim * (share := settings.pop("partial_rotary_factor", 1)))
    if share > 1 or rotary_dim % 2:
        raise config.error(f"RoPE cannot rotate {rotary_dim} of a head's {head_dim} dimensions")
    return RopeConfig(rotary_dim, tuple(sorted(settings.items())))


def by_layer_type(config: HFConfig, sliding_theta: float) -> dict[str, HFConfig]:
    """Return a config for `read_rope` for each layer type, of a family that has a RoPE for each.

    In older files, rope_scaling and rope_theta are those of the full attention.
    """
    given = config.get("rope_parameters") or {}
    defaults = {"full_attention": config.get("rope_theta"), "sliding_attention": sliding_theta}
    if not (isinstance(given, dict) and given.keys() <= defaults.keys()):
        raise config.error(f"rope_parameters must have the keys {' and '.join(defaults)}")
    return {
        kind: config.with_values(
            rope_parameters=given.get(kind),
            rope_scaling=config.get("rope_scaling") if kind == "full_attention" else None,
            rope_theta=theta,
        )
        for kind, theta in defaults.items()
    }


def _read_settings(config: HFConfig, support: RopeSupport) -> dict[str, Any]:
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

    fixed: dict[str, Any] = dict(FIXED)
    numbers = {"rope_theta": config.get("rope_theta", 1e4), **PARAMETERS[kind]}
    share = config.get("partial_rotary_factor") if support.partial else 1.0
    (numbers if support.partial else fixed)["partial_rotary_factor"] = share
    if kind == "yarn":
        fixed |= FIXED_IN_YARN | ({"truncate": True} if support.yarn_always_truncates else {})
        if support.yarn_mscales:  # vLLM's YaRN for these families takes no attention_factor.
            fixed["attn_factor"] = 1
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
    _check_attention_factor(config, given.get("attention_factor"), rope)
    rope["rope_type"] = kind

    # Both libraries would drop rope_parameters whole, and so fall back to a rope_theta of 10,000.
    for name, value in new.items():
        if name in rope and value not in (rope[name], "default"):
            raise config.error(
                f"rope_scaling hides {name}={value!r} of rope_parameters; "
                "put all the settings in rope_parameters"
            )
    return rope


def _check_attention_factor(config: HFConfig, factor: Any, rope: dict[str, Any]) -> None:
    """Refuse an attention_factor other than YaRN's own."""
    plain_yarn = "beta_fast" in rope and "mscale" not in rope
    usual = _usual_attention_factor(rope) if plain_yarn else inf
    if factor is not None and not (type(factor) in (int, float) and isclose(factor, usual)):
        raise config.error(f"attention_factor={factor!r:.200} is not supported")


def _usual_attention_factor(yarn: dict[str, Any]) -> float:
    return 1 + 0.1 * log(max(1, yarn["factor"]))


def with_attention_factor(settings: Any) -> Any:
    """Return RoPE's settings with YaRN's `attn_factor` as the attention_factor that vLLM reads."""
    if not isinstance(settings, dict):
        return settings
    is_yarn = settings.get("rope_type", settings.get("type")) == "yarn"
    if is_yarn and settings.get("attn_factor", 1) != 1:
        scaled = settings["attn_factor"] * _usual_attention_factor(settings)
        return settings | {"attention_factor": scaled}
    return {name: with_attention_factor(value) for name, value in settings.items()}  # by layer type


def max_positions(config: HFConfig, rope: RopeConfig) -> int:
    """Return the longest sequence that vLLM allows the model, once its RoPE scaling is applied."""
    positions, settings = config.size("max_position_embeddings"), dict(rope.settings)
    if settings["rope_type"] in ("yarn", "linear"):
        return int(settings.get("original_max_position_embeddings", positions) * settings["factor"])
    return positions
