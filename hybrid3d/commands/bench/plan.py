"""`hybrid3d bench plan` times how long one rank takes to plan its resharding, without weights."""

import resource
import time
from itertools import accumulate
from typing import Any

from hybrid3d.models.pieces import PieceIndex
from hybrid3d.models.shards import generation_shards, training_shards
from hybrid3d.models.spec import ModelSpec
from hybrid3d.parallel_state.cluster import CARDS, Cluster
from hybrid3d.parallel_state.layout import GenerationLayout
from hybrid3d.reshard.manager import bucket_elements
from hybrid3d.reshard.placement import after, align, place
from hybrid3d.reshard.plan import into_rounds, least_seconds, plan_switch, received, traffic
from hybrid3d.reshard.transfer import lay_out_rounds

BF16_BYTES = 2


def time_plan(
    model: ModelSpec, generation: GenerationLayout, ranks_per_node: int, rank: int = 0
) -> dict[str, Any]:
    start = time.perf_counter()
    trained = training_shards(model, generation.training, rank)[::-1]  # Megatron reverses them.
    starts = list(accumulate((align(param_shard.size) for param_shard in trained), initial=0))
    param_shards, kept = generation_shards(model, generation.share(rank)), range(starts[-1])
    bucket = bucket_elements(
        shard := sum(param_shard.size for param_shard in param_shards), BF16_BYTES
    )
    placement = place(list(zip(trained, starts, strict=False)), param_shards, [kept], bucket)
    transfers = plan_switch(model, generation, rank, ranks_per_node)
    placed = PieceIndex(placement.pieces)
    rounds = into_rounds(transfers, -(-traffic(transfers) // bucket))
    laid_out, _ = lay_out_rounds(rounds, rank, placed, placed, after(kept) + placement.lent_weights)
    seconds = time.perf_counter() - start

    node, whole = rank // ranks_per_node, sum(weight.size for weight in model.weights())
    near = {pair: each for pair, each in transfers.items() if pair[0] // ranks_per_node == node}
    cluster = Cluster(CARDS["h100"], generation.training.size, ranks_per_node)
    return {
        "layout": f"{generation.training} -> TP{generation.tp}",
        "seconds": round(seconds, 2),
        "peak_host_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "model_bytes": BF16_BYTES * whole,
        "generation_shard_bytes": BF16_BYTES * shard,
        "bytes_received": BF16_BYTES * received(transfers, rank),
        "bytes_received_within_node": BF16_BYTES * received(near, rank),
        "bytes_received_full_gather": BF16_BYTES
        * (whole - sum(param_shard.size for param_shard in trained)),
        "least_seconds": round(least_seconds(transfers, rank, cluster, BF16_BYTES), 3),
        "rounds": len(rounds),
        "copies": len(placement.copies) + sum(len(r.pack) + len(r.unpack) for r in laid_out),
    }
