"""Plain torch twins of the Triton kernels with which vLLM's model runner keeps its books.

Each takes the arguments of the function that it replaces. None handles speculative tokens.
`requests` maps a batch's rows to the runner's state, and `starts` has each row's first token.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu.buffer_utils import UvaBuffer
from vllm.v1.worker.gpu import buffer_utils, model_runner
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.buffer_utils import FusedStagedWriter, StagedWriteTensor
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.utils import KVBlockZeroer


def _tokens_of(requests: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each token of a batch, its request and its index among that request's tokens."""
    rows = torch.repeat_interleave(starts[: len(requests) + 1].diff())
    return requests[rows], torch.arange(len(rows)) - starts[rows]


def _prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    requests: Tensor,
    starts: Tensor,
    all_token_ids: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    request, offset = _tokens_of(requests, starts)
    known = all_token_ids[request, computed[request] + offset]
    prefilling = computed[request] < prefill_lengths[request]
    input_ids[: len(request)][prefilling] = known[prefilling]


def _prepare_pos_seq_lens(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    request, offset = _tokens_of(requests, starts)
    positions[: len(request)] = computed[request] + offset
    lengths.zero_()
    lengths[: len(requests)] = computed[requests] + starts[: len(requests) + 1].diff()


def _combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    *_: Any,
) -> Tensor:
    last_tokens = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prefill_lengths[requests]
    input_ids[last_tokens[decoding]] = last_sampled[requests[decoding], 0].int()
    return last_tokens


def _post_update(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    bin_counts: Tensor,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor,
    all_token_ids: Tensor,
    total_lengths: Tensor,
    *_: Any,
) -> None:
    row, step = (torch.arange(sampled.shape[1]) < num_sampled[:, None]).nonzero(as_tuple=True)
    all_token_ids[requests[row], total_lengths[requests[row]] + step] = sampled[row, step].int()
    some = num_sampled > 0
    last_sampled[requests[some], 0] = sampled[some, num_sampled[some] - 1]
    total_lengths[requests] += num_sampled
    computed[requests] += starts[: len(requests) + 1].diff() - num_rejected


def _apply_write(staged: Any) -> None:
    if not staged._staged_write_indices:
        return
    contents = np.concatenate(staged._staged_chunks())
    rows = staged.gpu.view(staged.num_rows, -1).numpy()
    writes = np.split(contents, staged._staged_write_cu_lens[:-1])
    places = zip(staged._staged_write_indices, staged._staged_write_starts, strict=True)
    for (row, start), values in zip(places, writes, strict=True):
        rows[row, start : start + len(values)] = values
    staged.clear_staged_writes()


def _apply_all_writes(_: Any, tensors: Iterable[Any], *__: Any) -> None:
    for staged in tensors:
        staged.apply_write()


def _gather_block_tables(tables: Any, requests: Tensor, **_: Any) -> tuple[Tensor, ...]:
    return tuple(table.gpu[requests] for table in tables.block_tables)


def _compute_slot_mappings(
    tables: Any, requests: Tensor, starts: Tensor, positions: Tensor, num_tokens_padded: int
) -> Tensor:
    request, _ = _tokens_of(requests, starts)
    positions = positions[: len(request)]
    slots = tables.slot_mappings[:, :num_tokens_padded].fill_(PAD_SLOT_ID)
    for group, size in enumerate(tables.block_sizes):
        if tables.slot_mapping_enabled[group]:
            blocks = tables.block_tables[group].gpu[request, positions // size]
            slots[group, : len(request)] = blocks * size + positions % size
    return slots


def _do_nothing(*_: Any, **__: Any) -> None:
    return None


def install() -> None:
    import vllm.v1.worker.cpu.shm  # noqa: F401 (It stands in for CUDA's streams and events.)

    buffer_utils.UvaBuffer = UvaBuffer
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    model_runner.prepare_prefill_inputs = _prepare_prefill_inputs
    model_runner.prepare_pos_seq_lens = _prepare_pos_seq_lens
    model_runner.combine_sampled_and_draft_tokens = _combine_sampled_and_draft_tokens
    model_runner.post_update = _post_update
    StagedWriteTensor.apply_write = _apply_write
    FusedStagedWriter.apply = _apply_all_writes
    BlockTables.gather_block_tables = _gather_block_tables
    BlockTables.compute_slot_mappings = _compute_slot_mappings
    MambaHybridModelState.postprocess_state = _do_nothing  # It counts accepted drafts.
    KVBlockZeroer.zero_block_ids = _do_nothing  # Our attention reads no slot that it did not write.
