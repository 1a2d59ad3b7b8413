"""Runs a burst of our decode steps inside vLLM's model runner, from CUDA graphs on a GPU.

The runner prepares each step's inputs on the host, which takes longer than a small step. Here they
are prepared once for the burst, and each step's tokens reach the next without leaving the GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_tp_group, graph_capture
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput

from hybrid3d.kernels.decode import chunks
from hybrid3d.kernels.decode.attention import Work, chunk_limits
from hybrid3d.kernels.decode.fp8 import Fp8Format
from hybrid3d.kernels.decode.kv_cache import Rows
from hybrid3d.kernels.decode.ngrams import CONTEXT, Spans
from hybrid3d.models.spec import ModelSpec
from hybrid3d.rollout.burst_tokens import (
    BurstTokens,
    DraftedTokens,
    LookupTable,
    PlainTokens,
    Sampled,
    joined_texts,
)
from hybrid3d.rollout.decode_step import DecodeStep
from hybrid3d.rollout.vllm.bursts import Burst
from hybrid3d.rollout.vllm.lora import of_linear_layers
from hybrid3d.rollout.vllm.memory import Memory
from hybrid3d.rollout.vllm.sampler import sampler_output


class Shape(NamedTuple):
    """Describes the batch of one CUDA graph."""

    requests: int
    width: int  # rows for each request

    @property
    def rows(self) -> int:
        return self.requests * self.width


class FusedDecode:
    """Holds a decode step for each shape, and the buffers that all of them read and write."""

    def __init__(
        self,
        runner: Any,
        model: ModelSpec,
        memory: Memory,
        shapes: list[Shape],
        fp8_formats: list[Fp8Format],
        rope_shifts: np.ndarray | None,
    ) -> None:
        """With images, `rope_shifts` has what M-RoPE adds to the positions of each request."""
        self._rope_shifts = rope_shifts
        self._runner = runner
        self._model = runner.get_model()  # for its embedding and its head, which TP splits
        self._shapes = sorted(shapes, key=lambda shape: shape.rows)
        by_name = runner.kv_caches_by_layer
        caches = [by_name[name] for name in sorted(by_name, key=extract_layer_index)]
        adapters = of_linear_layers(memory.adapters)
        tp = get_tp_group()
        self._step = DecodeStep(
            model, memory.weights, adapters, caches, fp8_formats, tp, runner.max_model_len
        )
        self._give_vllm_our_rope_table()
        self._limits = {
            shape: chunk_limits(shape.requests, *self._step.head_shape, shape.width)
            for shape in shapes
        }
        lines = max(chunks.upper_bounds(s.requests, *self._limits[s])[0] for s in shapes)
        drafts = any(shape.width > 1 for shape in shapes)
        self._table = LookupTable(runner.device) if drafts else None

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=runner.device)

        most = self._shapes[-1].rows
        (block_table,) = runner.block_tables.block_tables
        shifts = None if rope_shifts is None else zeros(most)
        self._rows = Rows(zeros(most), zeros(most), block_table.gpu, shifts)
        self._work = Work(zeros(1), zeros(lines, chunks.FIELDS), zeros(most + 1))
        self._tokens = zeros(most).long()
        self._hidden = zeros(most, model.hidden_size).to(runner.dtype)
        self._steps: dict[Shape, Callable[[], None]] = {
            shape: partial(self._forward, shape) for shape in shapes
        }

    def _give_vllm_our_rope_table(self) -> None:
        """Make prefill use the trainer's angles. vLLM's own table is rounded to bf16."""
        (table,) = self._step.rope_tables.values()
        for module in self._model.modules():
            if isinstance(module, RotaryEmbeddingBase):
                module.cos_sin_cache = table

    @torch.inference_mode()
    def run_each_size(self) -> None:
        """Run the step once at each shape, on no requests, for its kernels to be compiled."""
        for shape in self._shapes:
            self._forward(shape)
        if self._table:
            self._table.run_each_kernel()

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        self._rows.lengths.zero_()
        pool = torch.cuda.graph_pool_handle()
        with graph_capture(self._runner.device):
            for shape in reversed(self._shapes):  # The smaller ones reuse the first one's memory.
                self._forward(shape)  # This loads the kernels, which a capture cannot do.
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool):
                    self._forward(shape)
                self._steps[shape] = graph.replay

    def _forward(self, shape: Shape) -> None:
        embeddings = self._model.embed_input_ids(self._tokens[: shape.rows])
        self._hidden[: shape.rows] = self._step(embeddings, self._rows, self._work, shape.width)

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

    def _decode(self, requests: Tensor, indices: np.ndarray, burst: Burst) -> Sampled:
        """Run the burst's passes.

        A request that has sampled a stop token attends to nothing. The scheduler learns of the stop
        only after the next burst has been launched. If vLLM runs that pass, it reads KV slots that
        the request never wrote, and its logits may be NaN. They are dropped too.
        """
        # While a burst with drafts is under way, the host knows only these upper bounds.
        most_tokens = self._runner.req_states.num_computed_tokens_np[indices] + burst.steps
        run_step = self._plan(most_tokens, burst)
        text = self._tokens_of(requests, most_tokens, burst)
        count = len(indices) * burst.width
        row_requests = requests[:, None].expand(-1, burst.width).flatten().contiguous()
        self._rows.requests[:count] = row_requests
        if self._rope_shifts is not None and self._rows.rope_shifts is not None:
            shifts = self._rope_shifts[indices].repeat(burst.width)
            self._rows.rope_shifts[:count] = self._to_device(shifts)
        sample = self._runner.sampler.for_requests(row_requests, indices)
        for _ in range(burst.passes):
            positions = text.feed(self._tokens[:count], self._rows.lengths[:count])
            run_step()
            logits = self._model.compute_logits(self._hidden[:count])
            text.keep(*sample(logits, positions))
        return text.result()

    def _plan(self, lengths: np.ndarray, burst: Burst) -> Callable[[], None]:
        """Send the GPU the chunks of sequences of these lengths, and return their decode step."""
        shape = next(
            shape
            for shape in self._shapes
            if shape.width == burst.width and shape.requests >= len(lengths)
        )
        by_request = chunks.cut(lengths, burst.shared_tokens, *self._limits[shape])
        table, offsets = chunks.widen(by_request, shape.width)
        offsets = np.pad(offsets, (0, shape.rows + 1 - len(offsets)), "edge")
        for values, buffer in zip((np.r_[len(table)], table, offsets), self._work, strict=True):
            async_tensor_h2d(values.astype(np.int32), out=buffer[: len(values)])
        self._rows.lengths.zero_()
        return self._steps[shape]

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
