"""The sampler of vLLM's model runner V2, with our one-pass kernel in place of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from hybrid3d.kernels.sampling import draw


class OnePassSampler(Sampler):
    """Samples a token and its log-prob together.

    It relies on our requests having no penalties, and a temperature of 1 or 0 (greedy). The model
    has already applied any other temperature to the logits.
    """

    def for_requests(
        self, requests: Tensor, on_host: np.ndarray
    ) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Return a function from these requests' logits and positions to tokens and log-probs."""
        states = self.sampling_states
        top_k, top_p = states.get_top_k_top_p(requests, on_host)

        def sample(logits: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
            allowed = None
            if top_k is not None or top_p is not None:
                allowed = apply_top_k_top_p_triton(logits.clone(), top_k, top_p)
            settings = states.temperature.gpu, states.seeds.gpu
            return draw(logits, positions, requests, *settings, allowed)

        return sample

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        requests = batch.idx_mapping
        sample = self.for_requests(requests, batch.idx_mapping_np)
        tokens, log_probs = sample(logits, batch.positions[batch.logits_indices])
        ones, prompts = batch.seq_lens.new_ones(batch.num_reqs), self.req_states.prefill_len.gpu
        counts = get_num_sampled_and_rejected(
            ones, batch.seq_lens, batch.cu_num_logits, requests, prompts
        )
        return sampler_output(tokens, log_probs, *counts)


def sampler_output(tokens: Tensor, log_probs: Tensor, sampled: Tensor, rejected: Tensor) -> Any:
    unused_ranks = sampled
    log_probs = LogprobsTensors(tokens, log_probs, unused_ranks)
    return SamplerOutput(tokens, log_probs, None, sampled, rejected)
