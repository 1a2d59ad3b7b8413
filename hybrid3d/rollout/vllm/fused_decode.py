"""Runs a burst of our decode steps inside vLLM's model runner, from CUDA graphs on a GPU.

The runner prepares each step's inputs on the host, which takes longer than a small step. Here they
are prepared once for the burst, and each step's tokens reach the next without leaving the GPU.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput

from hybrid3d.kernels.decode.ngrams import CONTEXT, Spans
from hybrid3d.rollout.burst_tokens import (
    BurstTokens,
    DraftedTokens,
    LookupTable,
    PlainTokens,
    Sampled,
    joined_texts,
)
from hybrid3d.rollout.vllm.bursts import Burst
from hybrid3d.rollout.vllm.data_parallel import Activity, announce
from hybrid3d.rollout.vllm.decode_graphs import DecodeGraphs
from hybrid3d.rollout.vllm.sampler import sampler_output


class FusedDecode:
    def __init__(self, runner: Any, graphs: DecodeGraphs, rope_shifts: np.ndarray | None) -> None:
        """With images, `rope_shifts` has what M-RoPE adds to the positions of each request."""
        self._runner = runner
        self._model = runner.get_model()  # for its head, which TP splits
        self.graphs = graphs
        self._rope_shifts = rope_shifts
        drafts = any(shape.width > 1 for shape in graphs.shapes)
        self._table = LookupTable(runner.device) if drafts else None

    @torch.inference_mode()
    def run_each_kernel(self) -> None:
        """Run every variant of the kernels on no requests, for them to be compiled."""
        self.graphs.run_each_size()
        if self._table:
            self._table.run_each_kernel()

    @torch.inference_mode()
    def run(self, step: Any) -> AsyncOutput:
        """Do the work of the runner's `execute_model` and `sample_tokens`, for a whole burst."""
        runner = self._runner
        runner.finish_requests(step)
        runner.update_requests(step)
        runner.block_tables.apply_staged_writes()
        names = list(step.num_scheduled_tokens)
        indices = np.array([runner.req_states.req_id_to_index[name] for name in names], np.int64)
        requests = self._to_device(indices)
        tokens, log_probs, counts = self._decode(requests, indices, step.burst)

        steps = step.burst.steps
        starts = steps * torch.arange(len(names) + 1, dtype=torch.int32, device=runner.device)
        runner.postprocess_sampled(requests, tokens, counts, steps - counts, starts)
        return AsyncOutput(
            ModelRunnerOutput(req_ids=names),
            sampler_output(tokens, log_probs, counts),
            counts,
            runner.main_stream,
            runner.output_copy_stream,
            check_ep_fault=False,
            pending_aux_output=None,
        )

    @torch.inference_mode()
    def run_idle(self, requests: int) -> None:
        """Make a pass of empty rows, for the replicas that share these experts and are decoding."""
        self.graphs.caches.empty()
        self.graphs.run(self.graphs.smallest_shape(requests, 1), Activity.OUR_STEP)

    def _decode(self, requests: Tensor, indices: np.ndarray, burst: Burst) -> Sampled:
        """Run the burst's passes.

        A request that has sampled a stop token attends to nothing. The scheduler learns of the stop
        only after the next burst has been launched. If vLLM runs that pass, it reads KV slots that
        the request never wrote, and its logits may be NaN. They are dropped too.
        """
        # While a burst with drafts is under way, the host knows only these upper bounds.
        most_tokens = self._runner.req_states.num_computed_tokens_np[indices] + burst.steps
        graphs = self.graphs
        caches = graphs.caches
        text = self._tokens_of(requests, most_tokens, burst)
        count = len(indices) * burst.width
        row_requests = requests[:, None].expand(-1, burst.width).flatten().contiguous()
        caches.requests[:count] = row_requests
        if self._rope_shifts is not None and caches.rope_shifts is not None:
            shifts = self._rope_shifts[indices].repeat(burst.width)
            caches.rope_shifts[:count] = self._to_device(shifts)
        sample = self._runner.sampler.for_requests(row_requests, indices)
        planned = None
        for _ in range(burst.passes):
            joint = announce(Activity.OUR_STEP, len(indices))
            shape = graphs.smallest_shape(joint.requests, burst.width)
            if shape != planned:  # Within a burst, only another replica's batch can change it.
                caches.plan(shape, most_tokens, burst.shared_tokens)
                planned = shape
            positions = text.feed(graphs.tokens[:count], caches.lengths[:count])
            graphs.run(shape, joint.activity)
            logits = self._model.compute_logits(graphs.hidden[:count])
            text.keep(*sample(logits, positions))
        return text.result()

    def _tokens_of(self, requests: Tensor, most_tokens: np.ndarray, burst: Burst) -> BurstTokens:
        """Return the holder of a burst's tokens, which starts where its requests have come to."""
        states = self._runner.req_states
        positions = states.num_computed_tokens.gpu[requests].long()
        stop_ids = self._to_device(np.array(burst.stop_ids, np.int64))
        drafts = burst.drafts
        if drafts is None:
            last = states.last_sampled_tokens[requests]
            return PlainTokens(last, positions, stop_ids, burst.passes)
        assert self._table
        if drafts.earlier:
            row, fields = joined_texts(drafts.earlier)
            longest = max(len(ids) for _, ids in drafts.earlier)
            self._table.learn(self._to_device(row), Spans(*self._to_device(fields)), longest)
        texts = states.all_token_ids.gpu
        scopes = self._to_device(drafts.scopes)
        unknown = Spans(requests, scopes, self._to_device(drafts.known_tokens), positions + 1)
        self._table.learn(texts, unknown, int((most_tokens - drafts.known_tokens).max()))
        places = positions[:, None] + torch.arange(1 - CONTEXT, 1, device=positions.device)
        suffixes = texts[requests[:, None], places.clamp(min=0)]
        return DraftedTokens(
            suffixes, positions, stop_ids, burst.passes, drafts.width, self._table, scopes
        )

    def _to_device(self, values: np.ndarray) -> Tensor:
        return async_tensor_h2d(values, self._runner.device)
