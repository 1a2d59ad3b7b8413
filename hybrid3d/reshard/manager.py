"""The sharding managers, which switch a rank's weights between training and generation."""

import logging
import time
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from hybrid3d.errors import RunError
from hybrid3d.models.pieces import PieceIndex, Region
from hybrid3d.models.shards import generation_shards
from hybrid3d.models.spec import ModelSpec
from hybrid3d.parallel_state.cluster import GIB, OTHER_CARD, Cluster, local_card
from hybrid3d.parallel_state.layout import GenerationLayout
from hybrid3d.parallel_state.world import World
from hybrid3d.reshard.memory import AddressSpace, LentBlock, address_ranges
from hybrid3d.reshard.placement import Located, Placement, after, place, place_apart
from hybrid3d.reshard.plan import into_rounds, least_seconds, plan_switch, traffic
from hybrid3d.reshard.transfer import Converter, Exchange, connect_peers, lay_out_rounds

log = logging.getLogger(__name__)

# Each of the two staging buckets holds this fraction of the generation shard, up to a limit.
BUCKET_SHARE, MAX_BUCKET_BYTES = 0.07, GIB


def bucket_elements(shard: int, item_bytes: int) -> int:
    return max(1, min(int(BUCKET_SHARE * shard), MAX_BUCKET_BYTES // item_bytes))


class TrainingSide(Protocol):
    constants: dict[str, Tensor]
    dtype: torch.dtype

    def buffers(self) -> list[tuple[Tensor, list[Located]]]: ...
    def finish_param_sync(self) -> None: ...


class GenerationSide(Protocol):
    def connect(self) -> None: ...
    def cache_bytes(self, weight_bytes: int, reserved_bytes: int) -> int: ...
    def start(self, weights: dict[str, Tensor], cache: Tensor) -> None: ...
    def wake_up(self) -> None: ...
    def sleep(self) -> None: ...
    def stop(self) -> None: ...


class MegatronVLLMShardingManager:
    """Inside `with manager:` vLLM can generate; outside it, Megatron can train.

    Creating and entering it are collectives. Leaving it needs no communication, and restores the
    training weights whatever was raised inside.
    """

    def __init__(
        self,
        trainer: TrainingSide,
        rollout: GenerationSide,
        model: ModelSpec,
        layout: GenerationLayout,
        world: World,
        least_block_bytes: int = 0,
        bytes_outside_the_block: int = 0,
    ) -> None:
        """Plan the resharding, allocate the memory that vLLM and training share, and start vLLM.

        That memory is one `LentBlock`. `least_block_bytes` is the largest single allocation that
        training makes. The block stays mapped, so a smaller one could split free memory into two
        parts that are both too small. `bytes_outside_the_block` are left free for what training
        allocates on other streams.
        """
        self._trainer, self.rollout, self._world = trainer, rollout, world
        self._min_block_bytes = least_block_bytes
        buffers = trainer.buffers()
        self._kept = [buffer for buffer, _ in buffers]
        self._param_shards = generation_shards(model, layout.share(world.rank))
        item = trainer.dtype.itemsize
        kept = address_ranges(self._kept)
        shard = sum(param_shard.size for param_shard in self._param_shards)

        bucket = bucket_elements(shard, item)
        located = [
            (param_shard, span.start + offset)
            for span, (_, param_shards) in zip(kept, buffers, strict=True)
            for param_shard, offset in param_shards
        ]
        self._placement, source = self._place(located, kept, bucket)
        transfers = plan_switch(model, layout, world.rank, world.local_size)
        self._rounds, buckets = lay_out_rounds(
            into_rounds(transfers, max(world.gather(-(-traffic(transfers) // bucket)))),
            world.rank,
            source,
            PieceIndex(self._placement.pieces),
            staging=after(kept[-1]) + self._placement.lent_weights,
        )
        self.kept_bytes = sum(b.nbytes for b in self._kept if b.device == world.device)
        self.shard_bytes = shard * item
        self.lent_weight_bytes = self._placement.lent_weights * item
        # Staging borrows the start of the KV cache, which is empty during a switch.
        self.staging_bytes = max(self._placement.staging, buckets) * item
        cluster = Cluster(local_card(world.local_size) or OTHER_CARD, world.size, world.local_size)
        self._least_ms = 1e3 * least_seconds(transfers, world.rank, cluster, item)
        self.recoveries = 0
        self._totals = dict.fromkeys(
            ["to_generation_ms", "to_training_ms", "bytes_received_max"], 0.0
        )

        trainer.finish_param_sync()
        connect_peers(transfers, world.rank, world.device)
        rollout.connect()
        reserved_bytes = self.lent_weight_bytes + bytes_outside_the_block
        self._allocate_block(rollout.cache_bytes(self.shard_bytes, reserved_bytes))
        try:
            self._start_rollout()
        finally:
            self._to_training()

    def __enter__(self) -> None:
        self._world.synchronize()
        start = time.perf_counter()
        self._trainer.finish_param_sync()
        owned = self._world.minimum(self.block.reclaim())
        try:
            if owned:
                self._to_generation()
            else:
                self._restart_on_new_block()
            self.rollout.wake_up()
        except BaseException:
            self._to_training()
            raise
        self._world.synchronize()
        self._totals["to_generation_ms"] += 1e3 * (time.perf_counter() - start)

    def __exit__(self, *exception: object) -> None:
        start = time.perf_counter()
        try:
            self.rollout.sleep()
        finally:
            self._to_training()
        self._totals["to_training_ms"] += 1e3 * (time.perf_counter() - start)

    def take_metrics(self) -> dict[str, float]:
        """Return this rank's metrics since the last call, and reset them."""
        held = self.kept_bytes + self.lent_weight_bytes + self.staging_bytes
        metrics = self._totals | {
            "peak_weight_ratio": held / max(self.kept_bytes, self.shard_bytes),
            "recoveries": self.recoveries,
            "least_ms": self._least_ms,
            "bucket_ms_max": self._exchange.slowest_bucket_ms(),
            "bucket_least_ms": self._least_ms / max(1, len(self._rounds)),
        }
        self._totals = dict.fromkeys(self._totals, 0.0)
        named = {f"switch/{name}": value for name, value in metrics.items()}
        return named | {"memory/kv_cache_gb": len(self.cache) / GIB}

    def generation_pieces(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[Region, Tensor]]:
        """Yield each Hugging Face tensor slice in vLLM's `weights`, with its flat values.

        Call this inside `with manager:`.
        """
        for param_shard in self._param_shards:
            for region, at in param_shard.pieces:
                yield region, weights[param_shard.name].reshape(-1)[at : at + region.size]

    def _place(
        self, located: list[Located], kept: list[range], bucket: int
    ) -> tuple[Placement, PieceIndex]:
        """Return where vLLM's weights go in memory, and an index of the slices to send from."""
        placement = place(located, self._param_shards, kept, bucket)
        return placement, PieceIndex(placement.pieces)

    def _restore_training_weights(self) -> None:
        self._converter.to_training()

    def _to_generation(self) -> None:
        self._converter.to_generation()
        self._totals["bytes_received_max"] = self._exchange.run()

    def _to_training(self) -> None:
        self._restore_training_weights()
        self._world.synchronize()  # vLLM's other streams must also be done with the block.
        self.block.lend()

    def _allocate_block(self, cache_bytes: int) -> None:
        size = self.lent_weight_bytes + max(cache_bytes, self.staging_bytes)
        self.block = LentBlock(max(size, self._min_block_bytes), self._world.device)
        self.cache = self.block.memory[self.lent_weight_bytes :][:cache_bytes]
        space = AddressSpace([*self._kept, self.block.memory.view(self._trainer.dtype)])
        addresses = self._placement.addresses
        self.weights = {
            s.name: space.tensor(addresses[s.name], s.shape) for s in self._param_shards
        }
        self._converter = Converter(self._placement.copies, space)
        self._exchange = Exchange(self._rounds, space, self._world.device.type == "cuda")

    def _start_rollout(self) -> None:
        self._to_generation()  # vLLM warms up and captures its graphs on real weights.
        self.rollout.start(self.weights | self._trainer.constants, self.cache)

    def _restart_on_new_block(self) -> None:
        """Restart vLLM on newly allocated memory, shrinking the KV cache until it fits."""
        self.recoveries += 1
        log.warning(
            "the lent memory did not come back at its address on every rank, as something that "
            "was allocated during training is still alive; restarting vLLM, which is slow"
        )
        self.rollout.stop()
        cache_bytes = self.cache.numel()
        while cache_bytes:
            self.block.release()
            try:
                self._allocate_block(cache_bytes)
                fits = True
            except torch.OutOfMemoryError:
                fits, self._min_block_bytes = False, 0
            if self._world.minimum(fits):
                return self._start_rollout()
            cache_bytes = cache_bytes * 3 // 4 // 2**20 * 2**20
        raise RunError("no GPU memory is left for the generation weights and a KV cache")


class FsdpVLLMShardingManager(MegatronVLLMShardingManager):
    """Reshards an FSDP model for vLLM, leaving its fp32 shards in place during generation.

    All of vLLM's weights lie in the memory that training reuses between rollouts (`LentBlock`).
    They are cast as they are copied there or packed for sending.
    """

    def _place(
        self, located: list[Located], kept: list[range], bucket: int
    ) -> tuple[Placement, PieceIndex]:
        source = PieceIndex(
            piece for param_shard, address in located for piece in param_shard.at(address)
        )
        return place_apart(source, self._param_shards, after(kept[-1])), source

    def _restore_training_weights(self) -> None:
        self._converter.reset()


MANAGERS = {"megatron": MegatronVLLMShardingManager, "fsdp2": FsdpVLLMShardingManager}
