"""Describes Qwen3.5 models, dense or with experts, which have Qwen3-Next's mixers."""

from hybrid3d.models.families import common, qwen3_next, towers
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.layer import MLP
from hybrid3d.models.spec import Family, ModelSpec

UNTRAINED = "model.visual.", "mtp."
DENSE = Family("Qwen3_5ForCausalLM", untrained=UNTRAINED)
MOE = Family("Qwen3_5MoeForCausalLM", untrained=UNTRAINED, stacked_experts="stacked")


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that a Qwen3.5 config.json describes, with its vision tower."""
    text = common.text_config(config, f"{config.get('model_type')}_text")
    model = describe_text(text)
    return towers.with_qwen3_tower(model, config, 248056, towers.mrope_section(text, [11, 11, 10]))


def describe_text(config: HFConfig) -> ModelSpec:
    """Return the architecture that the config of a Qwen3.5 text model describes."""
    dense = config.get("model_type") == "qwen3_5_text"
    config = config.with_defaults(qwen3_next.DEFAULTS | {"num_key_value_heads": 4 if dense else 2})
    config.refuse_other_values({"norm_topk_prob": True, "mlp_only_layers": []})
    config = towers.without_mrope(config)
    mlp: MLP = common.read_dense_mlp(config) if dense else qwen3_next.read_moe(config)
    mixers = qwen3_next.read_mixers(config, interleaved=False)
    layers = common.pre_norm_layers(common.read_norm(config, zero_centered=True), mixers, mlp)
    return common.model_spec(DENSE if dense else MOE, config, layers)
