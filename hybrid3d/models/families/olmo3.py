"""Describes OLMo 3 models: windows, norms after each block, and norms over all of Q and of K."""

from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.layer import LayerSpec
from hybrid3d.models.rope import by_layer_type
from hybrid3d.models.spec import Family, ModelSpec

FAMILY = Family("Olmo3ForCausalLM", repeats_kv_heads=False)
THETA = 500000.0
DEFAULTS = {
    "max_position_embeddings": 2048,
    "sliding_window": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": THETA,
}


def describe(config: HFConfig) -> ModelSpec:
    """Return the architecture that an OLMo 3 config.json describes."""
    config = config.with_defaults(DEFAULTS)
    config.refuse_other_values(common.SUPPORTED)
    if config.get("rope_theta") != THETA:  # transformers would give it to the full attention alone.
        raise config.error("give rope_theta for each layer type, in rope_parameters")
    by_type = {
        kind: common.read_attention(own, qk_norm="whole")
        for kind, own in by_layer_type(config, THETA).items()
    }
    common.refuse_head_dim_of_its_own(config, by_type[common.FULL])
    by_type[common.SLIDING] = common.with_window(config, by_type[common.SLIDING])
    full, sliding = by_type[common.FULL], by_type[common.SLIDING]
    if not sliding.sliding_window and sliding.rope != full.rope:  # vLLM picks a RoPE by the window.
        raise config.error("sliding_window must be set, and shorter than the context")
    mixers = common.read_mixers(config, by_type, common.every_nth_full(config, 4, common.SLIDING))
    norm, mlp = common.read_norm(config), common.read_dense_mlp(config)
    return common.model_spec(FAMILY, config, [LayerSpec(None, x, None, mlp, norm) for x in mixers])
