"""Gives vLLM's text model the embeddings and the positions of images.

vLLM knows nothing of the tower. Its scheduler learns only which tokens are which image, for the
prefix cache, and its runner gets other inputs for the passes that have images.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor, nn
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.utils.torch_utils import async_tensor_h2d

from hybrid3d.job.role import Role
from hybrid3d.vision.cache_sizes import generation_cache_tokens
from hybrid3d.vision.encoder import ImageEncoder
from hybrid3d.vision.image import Image, Images, rope_positions, rope_shift
from hybrid3d.vision.tower import Tower


class _Chunk(NamedTuple):
    """The tokens of one image that a pass computes."""

    image: Image
    tokens: slice  # among the image's
    rows: np.ndarray  # among the pass's


class ImageInputs:
    """Runs the tower on the trainer's weights, and prepares the runner's inputs with its output.

    vLLM's RoPE has one axis. So its table gets a spare row for each token of a pass, into which a
    prefill writes the angles of M-RoPE.
    """

    def __init__(self, runner: Any, actor: Role, weights: dict[str, Tensor]) -> None:
        assert actor.model.tower and actor.processor
        self._spec = actor.model.tower
        self._runner = runner
        self._model = runner.get_model()
        self._device = runner.device
        tower = Tower(actor.model, lambda name, _: nn.Parameter(weights[name], False), self._device)
        frozen_as = None if actor.trains_tower else actor.folder
        self._encoder = ImageEncoder(tower, actor.processor, runner.dtype, frozen_as)
        capacity = generation_cache_tokens(runner.max_num_tokens, runner.max_model_len)
        self._outputs: LRUCache[Image, Tensor] = LRUCache(capacity, len)
        self._images: dict[str, Images] = {}  # by vLLM's name for a request
        self._deepstack: tuple[Tensor, Tensor] | None = None  # the rows and features of this pass
        # What M-RoPE adds to the positions of each of the runner's requests, after its prompt.
        self.rope_shifts = np.zeros(runner.max_num_reqs, np.int32)
        self._positions = torch.zeros(runner.max_num_tokens, dtype=torch.long, device=self._device)
        self._ropes = [x for x in self._model.modules() if isinstance(x, RotaryEmbeddingBase)]
        for index in range(self._spec.deepstack):
            self._model.model.layers[index].register_forward_hook(self._deepstack_hook(index))
        self._extend_model_state(runner.model_state)

    def _extend_model_state(self, state: Any) -> None:
        """Add to the methods with which vLLM's runner prepares a model's own inputs."""
        add_request = state.add_request
        prepare_inputs = state.prepare_inputs
        prepare_dummy_inputs = state.prepare_dummy_inputs
        if self._spec.bidirectional:
            state.mm_prefix_ranges = {}

        def add_with_images(index: int, request: Any) -> None:
            add_request(index, request)
            images = self._images.get(request.req_id, ())
            if self._spec.rope_axes:
                self.rope_shifts[index] = rope_shift(images)
            if self._spec.bidirectional:
                state.mm_prefix_ranges[request.req_id] = _runs(images)

        state.add_request = add_with_images
        state.prepare_inputs = lambda batch, *rest: (
            prepare_inputs(batch, *rest) | self._for_pass(batch)
        )
        state.prepare_dummy_inputs = lambda *sizes: (
            prepare_dummy_inputs(*sizes) | self._for_capture(*sizes)
        )

    def extend_rope_table(self) -> None:
        """Add the spare rows, once the table is final and before CUDA graphs have its address."""
        if not self._spec.rope_axes:
            return
        table = self._ropes[0].cos_sin_cache[: self._runner.max_model_len]
        table = torch.cat([table, table.new_zeros(self._runner.max_num_tokens, table.shape[1])])
        for rope in self._ropes:
            rope.cos_sin_cache = table
        self._axes = torch.tensor(self._spec.rope_axes * 2, device=self._device)  # cos, then sin

    def expect(self, name: str, images: Images) -> None:
        """Note a new request's images, and start decoding them."""
        self._images[name] = images
        self._encoder.prefetch(each.image for each in images if each.image not in self._outputs)

    def forget(self, name: str) -> None:
        self._images.pop(name, None)

    def drop_outputs(self) -> None:
        """Free the tower's outputs, which an update outdates."""
        self._outputs.clear()
        self._deepstack = None

    def _for_capture(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        """Return the inputs whose addresses a CUDA graph must read."""
        self._deepstack = None
        return {"positions": self._positions[:num_tokens]} if self._spec.rope_axes else {}

    def _for_pass(self, batch: Any) -> dict[str, Any]:
        """Return the inputs of the runner's batch that differ from a text model's."""
        self._deepstack = None
        prefilling = np.flatnonzero(batch.is_prefilling_np[: batch.num_reqs]).tolist()
        prefills = [row for row in prefilling if self._images.get(batch.req_ids[row])]
        inputs = {}
        if self._spec.rope_axes:
            inputs["positions"] = self._rope_positions(batch, prefills)
        chunks = [chunk for row in prefills for chunk in self._chunks(batch, row)]
        if chunks:
            inputs["inputs_embeds"] = self._embeddings(batch.input_ids, chunks)
        return inputs

    def _chunks(self, batch: Any, row: int) -> list[_Chunk]:
        start, end = _token_range(batch, row)
        chunks = []
        for each in self._images[batch.req_ids[row]]:
            places = each.places
            tokens = slice(*np.searchsorted(places, [start, end]))
            if len(inside := places[tokens]):
                rows = inside - start + batch.query_start_loc_np[row]
                chunks.append(_Chunk(each.image, tokens, rows))
        return chunks

    def _embeddings(self, ids: Tensor, chunks: list[_Chunk]) -> Tensor:
        outputs = {x.image: self._outputs[x.image] for x in chunks if x.image in self._outputs}
        new = self._encoder.encode((x.image for x in chunks if x.image not in outputs), ids.device)
        self._outputs.update(new)
        outputs |= new
        features = torch.cat([outputs[chunk.image][chunk.tokens] for chunk in chunks])
        features = features.unflatten(1, (1 + self._spec.deepstack, -1))
        rows = async_tensor_h2d(np.concatenate([chunk.rows for chunk in chunks]), self._device)
        self._deepstack = rows, features[:, 1:]
        return self._model.embed_input_ids(ids).index_copy_(0, rows, features[:, 0])

    def _deepstack_hook(self, layer: int) -> Any:
        def add_features(_: nn.Module, __: Any, outputs: tuple[Tensor, Tensor]) -> None:
            if self._deepstack:
                rows, features = self._deepstack
                outputs[0].index_add_(0, rows, features[:, layer])

        return add_features

    def _rope_positions(self, batch: Any, prefills: list[int]) -> Tensor:
        """Return each token's row in RoPE's table."""
        count = batch.num_reqs
        shifts = np.zeros(batch.num_tokens_after_padding, np.int64)
        by_request = self.rope_shifts[batch.idx_mapping_np[:count]]
        by_token = np.repeat(by_request, batch.num_scheduled_tokens[:count])
        shifts[: len(by_token)] = by_token
        positions = self._positions[: len(shifts)]
        torch.add(batch.positions, async_tensor_h2d(shifts, self._device), out=positions)
        positions.clamp_(min=0)  # A dummy pass has the shifts of earlier requests.
        if not prefills:
            return positions
        rows = []
        by_axis = []
        for row in prefills:
            start, end = _token_range(batch, row)
            whole = rope_positions(batch.prefill_len_np[row], self._images[batch.req_ids[row]])
            by_axis.append(whole[:, start:end])
            rows.append(np.arange(end - start) + batch.query_start_loc_np[row])
        index = async_tensor_h2d(np.concatenate(rows), self._device)
        by_frequency = async_tensor_h2d(np.concatenate(by_axis, axis=1), self._device)[self._axes]
        table = self._ropes[0].cos_sin_cache
        spare_rows = index + self._runner.max_model_len
        table[spare_rows] = table.gather(0, by_frequency.T)
        return positions.index_copy_(0, index, spare_rows)


def _token_range(batch: Any, row: int) -> tuple[int, int]:
    """Return the tokens of a prefilling request that a pass computes."""
    start = int(batch.num_computed_prefill_tokens_np[row])
    return start, start + int(batch.num_scheduled_tokens[row])


def _runs(images: Images) -> list[tuple[int, int]]:
    """Return the first and the last token of each run of image tokens."""
    return [(at, at + x.image.tokens.run_length - 1) for x in images for at in x.starts]
