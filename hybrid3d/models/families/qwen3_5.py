"""Describes Qwen3.5 models, dense or with experts, which have Qwen3-Next's mixers."""

from dataclasses import replace

from hybrid3d.models.families import common, qwen3_next
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.layer import MLP
from hybrid3d.models.spec import Family, ModelSpec

UNTRAINED = "model.visual.", "mtp."
DENSE = Family("Qwen3_5ForCausalLM", untrained=UNTRAINED)
MOE = Family("Qwen3_5MoeForCausalLM", untrained=UNTRAINED, stacked_experts="stacked")
MROPE = "mrope_section", "mrope_interleaved"  # On text, its three axes make a plain RoPE.


def describe(config: HFConfig) -> ModelSpec:
    """Return the text model that a Qwen3.5 config.json describes, beside a vision tower."""
    text = common.text_config(config, f"{config.get('model_type')}_text")
    return replace(describe_text(text), nested_names=(("model.", "model.language_model."),))


def describe_text(config: HFConfig) -> ModelSpec:
    """Return the architecture that the config of a Qwen3.5 text model describes."""
    dense = config.get("model_type") == "qwen3_5_text"
    config = config.with_defaults(qwen3_next.DEFAULTS | {"num_key_value_heads": 4 if dense else 2})
    config.refuse_other_values({"norm_topk_prob": True, "mlp_only_layers": []})
    for name in "rope_parameters", "rope_scaling":
        if isinstance(rope := config.get(name), dict):
            config = config.with_values(**{name: {k: rope[k] for k in rope if k not in MROPE}})
    mlp: MLP = common.read_dense_mlp(config) if dense else qwen3_next.read_moe(config)
    mixers = qwen3_next.read_mixers(config, interleaved=False)
    layers = common.pre_norm_layers(common.read_norm(config, zero_centered=True), mixers, mlp)
    return common.model_spec(DENSE if dense else MOE, config, layers)
