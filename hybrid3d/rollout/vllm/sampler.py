"""The sampler of vLLM's model runner, with our one-pass kernel in place of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from hybrid3d.kernels.decode.step import draw


class OnePassSampler(Sampler):
    """Samples a token and its log-prob together.

    It relies on our requests having no penalties, and a temperature of 1 or 0 (greedy). Any other
    temperature is the whole engine's, so that greedy responses get the trainer's log-probs too.
    """

    temperature = 1.0

    def for_requests(
        self, requests: Tensor, on_host: np.ndarray
    ) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Return a function from these requests' logits and positions to tokens and log-probs."""
        states = self.sampling_states
        top_k, top_p = states.get_top_k_top_p(requests, on_host)
        scale = 1 / self.temperature

        def sample(logits: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
            allowed = None
            if top_k is not None or top_p is not None:
                allowed = apply_top_k_top_p(logits.float() * scale, top_k, top_p)
            settings = states.temperature.gpu, states.seeds.gpu
            return draw(logits, positions, requests, *settings, scale, allowed)

        return sample

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        requests = batch.idx_mapping
        sample = self.for_requests(requests, batch.idx_mapping_np)
        tokens, log_probs = sample(logits, batch.positions[batch.logits_indices])
        prefilled = batch.seq_lens[: batch.num_reqs] >= self.req_states.prefill_len.gpu[requests]
        return sampler_output(tokens, log_probs, prefilled.int())


def sampler_output(tokens: Tensor, log_probs: Tensor, num_sampled: Tensor) -> Any:
    """Pack each request's tokens and log-probs, of which the first `num_sampled` count."""
    unused_ranks = num_sampled
    return SamplerOutput(
        sampled_token_ids=tokens,
        logprobs_tensors=LogprobsTensors(tokens, log_probs, unused_ranks),
        num_nans=None,
        num_sampled=num_sampled,
        num_rejected=torch.zeros_like(num_sampled),
    )
