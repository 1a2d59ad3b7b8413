"""Random models and layouts, for property tests."""

import dataclasses

from hypothesis import assume
from hypothesis import strategies as st

from hybrid3d.models.families import describe
from hybrid3d.models.shards import why_not_divisible
from hybrid3d.parallel_state.layout import GenerationLayout, Layout, split_layers
from tests import tiny


@st.composite
def jobs(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    kv, per_group = one_of(1, 2, 3, 4), one_of(1, 2, 4, 6)
    config = {
        "model_type": one_of("llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3"),
        "num_experts": 12,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "num_hidden_layers": draw(st.integers(1, 5)),
        "num_attention_heads": kv * per_group,
        "num_key_value_heads": kv,
        "head_dim": 4,
        "hidden_size": 4 * kv * per_group,
        "intermediate_size": one_of(24, 48),
        "vocab_size": one_of(7, 101, 150, 384),
        "tie_word_embeddings": draw(st.booleans()),
    }
    if config["model_type"] == "deepseek_v3":
        config = tiny.DEEPSEEK | config | {"n_routed_experts": 12, "n_shared_experts": 1}
    model = describe(config)
    tp = one_of(*(n for n in (1, 2, 3, 4, 6, 8) if not why_not_divisible(model, n)))
    pp = draw(st.integers(1, min(3, model.num_layers)))
    chunks = draw(st.integers(1, model.num_layers // pp)) if pp > 1 else 1
    first = draw(st.integers(1, model.num_layers - pp * chunks + 1)) if pp > 1 else None
    layout = Layout(tp, one_of(1, 2, 3), split_layers(model.num_layers, pp * chunks, first), chunks)
    assume(layout.size <= 12)
    if model.moe:
        ep = one_of(*(n for n in (1, 2, 3, 4) if layout.tp * layout.dp % n == 0))
        expert_tp = one_of(*(n for n in (1, 2, 3) if layout.tp * layout.dp % (ep * n) == 0))
        layout = dataclasses.replace(layout, ep=ep, expert_tp=expert_tp)
    legal = (
        n for n in range(1, 9) if layout.size % n == 0 and not why_not_divisible(model, n, True)
    )
    gen_tp = one_of(*legal)
    whole_experts = bool(model.moe) and 12 % gen_tp == 0 and draw(st.booleans())
    sharing = (n for n in (1, 2, 3) if layout.size % (n * gen_tp) == 12 % (n * gen_tp) == 0)
    dp = one_of(*sharing) if whole_experts else 1
    return model, GenerationLayout(gen_tp, layout, whole_experts, dp)
