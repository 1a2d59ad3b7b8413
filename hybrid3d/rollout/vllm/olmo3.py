"""OLMo 3 for vLLM: its Llama, with norms after each block and over all of Q and of K."""

from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models import llama


class Olmo3Attention(llama.LlamaAttention):
    def __init__(self, config: Any, prefix: str, **options: Any) -> None:
        self._layer_type = config.layer_types[llama.extract_layer_index(prefix)]
        super().__init__(config=config, prefix=prefix, **options)
        self.q_norm = RMSNorm(self.total_num_heads * self.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(self.total_num_kv_heads * self.head_dim, config.rms_norm_eps)

    def _init_rotary_emb(self, config: Any, quant_config: Any) -> None:
        self.rotary_emb = get_rope(
            self.head_dim,
            max_position=self.max_position_embeddings,
            rope_parameters=config.rope_parameters[self._layer_type],
        )

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        qkv, _ = self.qkv_proj(hidden_states)
        q, k, v = qkv.split([self.q_size, self.kv_size, self.kv_size], dim=-1)
        q = _norm_over_all_heads(self.q_norm, q)
        k = _norm_over_all_heads(self.k_norm, k)
        q, k = self.rotary_emb(positions, q, k)
        output, _ = self.o_proj(self.attn(q, k, v))
        return output


def _norm_over_all_heads(norm: RMSNorm, own_heads: Tensor) -> Tensor:
    tp = get_tp_group()
    whole = norm(tp.all_gather(own_heads.contiguous()))
    return whole.chunk(tp.world_size, dim=-1)[tp.rank_in_group]


class Olmo3Layer(llama.LlamaDecoderLayer):
    def __init__(self, vllm_config: Any, prefix: str) -> None:
        super().__init__(vllm_config, prefix, attn_layer_type=Olmo3Attention)
        del self.input_layernorm
        eps = self.post_attention_layernorm.variance_epsilon
        self.post_feedforward_layernorm = RMSNorm(self.hidden_size, eps)

    def forward(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the layer's last term and the rest of the residual stream, as Llama's does."""
        if residual is not None:
            hidden_states = hidden_states + residual
        attended = self.self_attn(positions, hidden_states)
        residual = hidden_states + self.post_attention_layernorm(attended)
        return self.post_feedforward_layernorm(self.mlp(residual)), residual


class Olmo3ForCausalLM(llama.LlamaForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=Olmo3Layer)
