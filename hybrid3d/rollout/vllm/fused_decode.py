"""Runs a burst of our decode steps inside vLLM's model runner, from CUDA graphs on a GPU.

The runner prepares each step's inputs on the host, which takes longer than a small step. Here they
are prepared once for the burst, and each step's tokens reach the next without leaving the GPU.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_tp_group, graph_capture
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput

from hybrid3d.kernels.decode import chunks
from hybrid3d.kernels.decode.attention import Work, chunk_limits
from hybrid3d.kernels.decode.kv_cache import Rows
from hybrid3d.models.spec import ModelSpec
from hybrid3d.rollout.decode_step import DecodeStep
from hybrid3d.rollout.vllm.bursts import Burst
from hybrid3d.rollout.vllm.sampler import sampler_output


class FusedDecode:
    """Holds a decode step for each batch size, and the buffers that all of them read and write."""

    def __init__(
        self, runner: Any, model: ModelSpec, weights: dict[str, Tensor], sizes: list[int]
    ) -> None:
        self._runner = runner
        self._model = runner.get_model()  # for its embedding and its head, which TP splits
        self._sizes = sizes
        by_name = runner.kv_caches_by_layer
        caches = [by_name[name] for name in sorted(by_name, key=extract_layer_index)]
        self._step = DecodeStep(model, weights, caches, get_tp_group(), runner.max_model_len)
        self._limits = {size: chunk_limits(size, *self._step.head_shape) for size in sizes}
        lines = max(chunks.upper_bounds(size, *self._limits[size])[0] for size in sizes)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=runner.device)

        most = sizes[-1]
        (block_table,) = runner.block_tables.block_tables
        self._rows = Rows(zeros(most), zeros(most), block_table.gpu)
        self._work = Work(zeros(1), zeros(lines, chunks.FIELDS), zeros(most + 1))
        self._tokens = zeros(most).long()
        self._hidden = zeros(most, model.hidden_size).to(runner.dtype)
        self._steps: dict[int, Callable[[], None]] = {
            size: partial(self._forward, size) for size in sizes
        }

    @torch.inference_mode()
    def run_each_size(self) -> None:
        """Run the step once at each batch size, on no requests, for its kernels to be compiled."""
        for size in self._sizes:
            self._forward(size)

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        self._rows.lengths.zero_()
        pool = torch.cuda.graph_pool_handle()
        with graph_capture(self._runner.device):
            for size in reversed(self._sizes):  # The smaller ones reuse the first one's memory.
                self._forward(size)  # This loads the kernels, which a capture cannot do.
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool):
                    self._forward(size)
                self._steps[size] = graph.replay

    def _forward(self, size: int) -> None:
        embeddings = self._model.embed_input_ids(self._tokens[:size])
        self._hidden[:size] = self._step(embeddings, self._rows, self._work)

    @torch.inference_mode()
    def run(self, step: Any) -> AsyncOutput:
        """Do the work of the runner's `execute_model` and `sample_tokens`, for a whole burst."""
        runner = self._runner
        runner.finish_requests(step)
        runner.update_requests(step)
        runner.block_tables.apply_staged_writes()
        names = list(step.num_scheduled_tokens)
        indices = np.array([runner.req_states.req_id_to_index[name] for name in names], np.int64)
        requests = async_tensor_h2d(indices, runner.device)
        self._rows.requests[: len(names)] = requests
        tokens, log_probs = self._decode(requests, indices, step.burst)

        steps = step.burst.steps
        starts = steps * torch.arange(len(names) + 1, dtype=torch.int32, device=runner.device)
        result = sampler_output(tokens, log_probs, starts.diff())
        runner.postprocess_sampled(
            requests, tokens, result.num_sampled, result.num_rejected, starts
        )
        return AsyncOutput(
            ModelRunnerOutput(req_ids=names),
            result,
            result.num_sampled,
            runner.main_stream,
            runner.output_copy_stream,
            check_ep_fault=False,
            pending_aux_output=None,
        )

    def _decode(self, requests: Tensor, indices: np.ndarray, burst: Burst) -> tuple[Tensor, Tensor]:
        """Return the burst's tokens and log-probs, each [requests, steps].

        A row that has sampled a stop token repeats it, and attends to nothing. The scheduler learns
        of the stop only after the next burst has been launched. If vLLM runs that pass, it reads KV
        slots that the row never wrote, and its logits may be NaN. They are dropped too.
        """
        states, device, count = self._runner.req_states, self._runner.device, len(indices)
        first_positions = states.num_computed_tokens_np[indices]
        run_step = self._plan(first_positions + burst.steps, burst.shared_tokens)
        positions = async_tensor_h2d(first_positions + np.arange(burst.steps)[:, None], device)
        lengths = (positions + 1).int()
        stop_ids = async_tensor_h2d(np.array(burst.stop_ids, np.int64), device)
        sample = self._runner.sampler.for_requests(requests, indices)
        last = states.last_sampled_tokens[requests]
        tokens, log_probs = [], []
        for step in range(burst.steps):
            going = (last != stop_ids).all(1, keepdim=True)
            torch.mul(lengths[step], going[:, 0], out=self._rows.lengths[:count])
            self._tokens[:count] = last[:, 0]
            run_step()
            logits = self._model.compute_logits(self._hidden[:count])
            drawn, log_prob = sample(logits, positions[step])
            last = torch.where(going, drawn, last)
            tokens.append(last)
            log_probs.append(log_prob)
        return torch.cat(tokens, 1), torch.cat(log_probs, 1)

    def _plan(self, lengths: np.ndarray, shared_tokens: np.ndarray) -> Callable[[], None]:
        """Send the GPU the chunks of sequences of these lengths, and return their decode step."""
        size = self._sizes[bisect_left(self._sizes, len(lengths))]
        table, offsets = chunks.cut(lengths, shared_tokens, *self._limits[size])
        offsets = np.pad(offsets, (0, size - len(lengths)), "edge")
        for values, buffer in zip((np.r_[len(table)], table, offsets), self._work, strict=True):
            async_tensor_h2d(values.astype(np.int32), out=buffer[: len(values)])
        self._rows.lengths.zero_()
        return self._steps[size]
