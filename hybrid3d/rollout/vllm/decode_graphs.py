"""Assembles our decode step inside vLLM's model runner, with a CUDA graph for each shape."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_tp_group, graph_capture
from vllm.forward_context import set_forward_context
from vllm.v1.worker.workspace import lock_workspace

from hybrid3d.models.layer import mlp_path
from hybrid3d.models.spec import ModelSpec
from hybrid3d.rollout.decode.mlps import VllmExperts
from hybrid3d.rollout.decode.shards import Shards
from hybrid3d.rollout.decode.step import DecodeStep
from hybrid3d.rollout.vllm.data_parallel import Activity, equal_rows, rows_beside_vllm
from hybrid3d.rollout.vllm.decode_caches import DecodeCaches, Shape
from hybrid3d.rollout.vllm.lora import Adapters, of_linear_layers
from hybrid3d.rollout.vllm.routing import RoutingLog


class DecodeGraphs:
    """Runs the step on `tokens` and the rows of `caches`, and leaves its result in `hidden`."""

    def __init__(
        self,
        runner: Any,
        model: ModelSpec,
        adapters: Adapters,
        caches: DecodeCaches,
        routing: RoutingLog | None,
    ) -> None:
        self._runner = runner
        self._model = runner.get_model()  # for its embedding, which TP splits, and its experts
        self._routing = routing
        self._has_experts = bool(model.expert_layers)
        self.caches = caches
        weights = dict(self._model.named_parameters())
        shards = Shards(model.family, weights, of_linear_layers(adapters), get_tp_group())
        experts = {index: self._experts(index, adapters) for index in model.expert_layers}
        self._step = DecodeStep(model, shards, caches.layers, experts)
        self.shapes = sorted(caches.shapes, key=lambda shape: shape.rows)
        self.tokens = torch.zeros_like(caches.lengths, dtype=torch.int64)
        self.hidden = self.tokens.new_zeros(len(self.tokens), model.hidden_size, dtype=runner.dtype)
        self._steps: dict[Shape, Callable[[], None]] = {
            shape: partial(self._forward, shape) for shape in self.shapes
        }

    def _experts(self, index: int, adapters: Adapters) -> VllmExperts:
        path = mlp_path(index).hf
        has_adapters = any(name.startswith(f"{path}.") for name in adapters)
        record = self._routing.recorder(index) if self._routing else None
        return VllmExperts(self._model.get_submodule(path), has_adapters, record)

    def smallest_shape(self, requests: int, width: int) -> Shape:
        return next(s for s in self.shapes if s.width == width and s.requests >= requests)

    def run(self, shape: Shape, activity: Activity) -> None:
        """`activity` is the highest among the replicas that share experts."""
        if activity is Activity.VLLMS_PASS:  # The replicas' batches differ, which no graph allows.
            self._forward(shape, rows_beside_vllm(shape.rows))
        else:
            self._steps[shape]()

    @torch.inference_mode()
    def run_each_size(self) -> None:
        """Run the step once at each shape, on no requests, for its kernels to be compiled."""
        for shape in self.shapes:
            self._forward(shape)

    @torch.inference_mode()
    def capture(self) -> None:
        """Capture the graphs. With experts, vLLM must have run its largest pass before."""
        self.caches.empty()
        pool = torch.cuda.graph_pool_handle()
        with graph_capture(self._runner.device):
            for shape in reversed(self.shapes):  # The smaller ones reuse the first one's memory.
                self._forward(shape)  # This loads the kernels, which a capture cannot do.
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool):
                    self._forward(shape)
                self._steps[shape] = graph.replay
        if self._has_experts:  # The graphs have the address of the experts' workspace.
            lock_workspace()

    def _forward(self, shape: Shape, rows_by_replica: Tensor | None = None) -> None:
        embeddings = self._model.embed_input_ids(self.tokens[: shape.rows])
        with self._context_for_experts(shape.rows, rows_by_replica):
            self.hidden[: shape.rows] = self._step(embeddings, shape.width)

    def _context_for_experts(
        self, rows: int, rows_by_replica: Tensor | None
    ) -> AbstractContextManager[Any]:
        """Tell vLLM's experts which rows to skip, and where to record the others' routing."""
        if not self._has_experts:
            return nullcontext()
        slots = self._routing and self._routing.slot_mapping(self.caches.rows_by_group, rows)
        return set_forward_context(
            None,
            self._runner.vllm_config,
            num_tokens=rows,
            num_tokens_across_dp=equal_rows(rows) if rows_by_replica is None else rows_by_replica,
            slot_mapping=slots,
            is_padding=self.caches.lengths[:rows] == 0,
        )
