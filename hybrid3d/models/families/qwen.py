"""Reads the parts of config.json that the Qwen families share."""

from hybrid3d.models.attention import AttentionConfig
from hybrid3d.models.families import common
from hybrid3d.models.hf_config import HFConfig
from hybrid3d.models.layer import MLP, Mixer
from hybrid3d.models.mlp import MoEConfig

SUPPORTED = common.supported_besides("use_sliding_window")
DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def read_mixers(config: HFConfig, attention: AttentionConfig) -> list[Mixer]:
    """Return each layer's attention, which has a window from `max_window_layers` on if asked."""
    if not config.get("use_sliding_window"):
        return common.read_mixers(config, {common.FULL: attention})
    by_type = {common.FULL: attention, common.SLIDING: common.with_window(config, attention)}
    first, count = config.get("max_window_layers", 28), config.size("num_hidden_layers")
    types = [common.SLIDING if index >= first else common.FULL for index in range(count)]
    mixers = common.read_mixers(config, by_type, types)
    if len(set(config.get("layer_types") or types)) > 1:
        raise config.error(
            "use_sliding_window: vLLM runs this family with a window in all layers or in none; "
            "see max_window_layers and layer_types"
        )
    return mixers


def read_mlps(config: HFConfig, moe: MoEConfig) -> list[MLP]:
    """Return each layer's MLP, by `decoder_sparse_step` and `mlp_only_layers`."""
    step, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    mlps = [
        common.read_dense_mlp(config) if index in dense or (index + 1) % step else moe
        for index in range(config.size("num_hidden_layers"))
    ]
    if moe not in mlps:
        raise config.error("decoder_sparse_step and mlp_only_layers leave no layer with experts")
    return list(mlps)
