"""Runs a burst of decode steps from CUDA graphs of `fused_model`, inside vLLM's model runner V2.

The runner prepares each step's inputs on the host, which takes longer than a small step. Here they
are prepared once for the burst, and each step's tokens reach the next without leaving the GPU.
"""

from bisect import bisect_left
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.parallel_state import graph_capture
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.buffer_utils import async_copy_to_gpu

from hybrid3d.kernels.decode import chunks
from hybrid3d.kernels.decode.attention import Work, chunk_limits
from hybrid3d.kernels.decode.kv_cache import Rows
from hybrid3d.rollout import fused_model
from hybrid3d.rollout.bursts import Burst
from hybrid3d.rollout.sampler import sampler_output


class FusedDecode:
    """Holds a CUDA graph for each batch size, and the buffers that all of them read and write."""

    def __init__(self, runner: Any, sizes: list[int]) -> None:
        self._runner, self._model, self._sizes = runner, runner.get_model(), sizes
        heads, most = fused_model.head_shape(self._model), sizes[-1]
        self._limits = {size: chunk_limits(size, *heads) for size in sizes}
        lines = max(chunks.upper_bounds(size, *self._limits[size])[0] for size in sizes)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=runner.device)

        (block_table,) = runner.block_tables.block_tables
        self._rows = Rows(zeros(most), zeros(most), block_table.gpu)
        self._work = Work(zeros(1), zeros(lines, chunks.FIELDS), zeros(most + 1))
        self._tokens = zeros(most).long()
        self._hidden = zeros(most, self._model.config.hidden_size).bfloat16()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    @torch.inference_mode()
    def capture(self) -> int:
        """Capture the graphs, in place of the runner's `capture_model`. Return their bytes."""
        pool, before = torch.cuda.graph_pool_handle(), torch.cuda.memory_reserved()
        with graph_capture(self._runner.device):
            for size in reversed(self._sizes):  # The smaller ones reuse the first one's memory.
                self._forward(size)  # This compiles the kernels.
                self._graphs[size] = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graphs[size], pool):
                    self._forward(size)
        return max(0, torch.cuda.memory_reserved() - before)

    def _forward(self, size: int) -> None:
        hidden = fused_model.forward(self._model, self._tokens[:size], self._rows, self._work)
        self._hidden[:size] = hidden

    @torch.inference_mode()
    def run(self, step: Any) -> AsyncOutput:
        """Do the work of the runner's `execute_model` and `sample_tokens`, for a whole burst."""
        runner, states, names = self._runner, self._runner.req_states, [*step.num_scheduled_tokens]
        runner.finish_requests(step)
        runner.update_requests(step)
        runner.block_tables.apply_staged_writes()
        indices = np.array([states.req_id_to_index[name] for name in names], np.int32)
        requests = async_copy_to_gpu(indices, self._rows.requests[: len(names)])
        tokens, log_probs = self._decode(requests, indices, step.burst)

        ends = torch.arange(len(names) + 1, dtype=torch.int32, device=runner.device)
        sampled, rejected = torch.full_like(requests, step.burst.steps), torch.zeros_like(requests)
        runner.postprocess_sampled(requests, tokens, sampled, rejected, ends * step.burst.steps)
        places = {name: row for row, name in enumerate(names)}
        output = ModelRunnerOutput(req_ids=names, req_id_to_index=places)
        result = sampler_output(tokens, log_probs, sampled, rejected)
        return AsyncOutput(output, result, sampled, runner.main_stream, runner.output_copy_stream)

    def _decode(self, requests: Tensor, indices: np.ndarray, burst: Burst) -> tuple[Tensor, Tensor]:
        """Return the burst's tokens and log-probs, each [requests, steps].

        A row that has sampled a stop token repeats it, and attends to nothing. The scheduler learns
        of the stop only after the next burst has been launched. If vLLM runs that pass, it reads KV
        slots that the row never wrote, and its logits may be NaN. They are dropped too.
        """
        states, device, count = self._runner.req_states, self._runner.device, len(indices)
        first_positions = states.num_computed_tokens_np[indices]
        graph = self._plan(first_positions + burst.steps, burst.shared_tokens)
        positions = async_copy_to_gpu(
            first_positions + np.arange(burst.steps)[:, None], device=device
        )
        lengths = (positions + 1).int()
        stop_ids = async_copy_to_gpu(np.array(burst.stop_ids, np.int64), device=device)
        sample = self._runner.sampler.for_requests(requests, indices)
        last, tokens, log_probs = states.last_sampled_tokens[requests], [], []
        for step in range(burst.steps):
            going = (last != stop_ids).all(1, keepdim=True)
            torch.mul(lengths[step], going[:, 0], out=self._rows.lengths[:count])
            self._tokens[:count] = last[:, 0]
            graph.replay()
            logits = self._model.compute_logits(self._hidden[:count])
            drawn, log_prob = sample(logits, positions[step])
            tokens.append(last := torch.where(going, drawn, last))
            log_probs.append(log_prob)
        return torch.cat(tokens, 1), torch.cat(log_probs, 1)

    def _plan(self, lengths: np.ndarray, shared_tokens: np.ndarray) -> torch.cuda.CUDAGraph:
        """Send the GPU the chunks of sequences of these lengths, and return their graph."""
        size = self._sizes[bisect_left(self._sizes, len(lengths))]
        table, offsets = chunks.cut(lengths, shared_tokens, *self._limits[size])
        offsets = np.pad(offsets, (0, size - len(lengths)), "edge")
        for values, buffer in zip((np.r_[len(table)], table, offsets), self._work, strict=True):
            async_copy_to_gpu(values.astype(np.int32), buffer[: len(values)])
        self._rows.lengths.zero_()
        return self._graphs[size]
