"""Reads the size of each kind of micro-batch from the config keys that verl has for it."""

from typing import Any

from hybrid3d.config.defaults import micro_batch_sizes
from hybrid3d.config.schema import LogProbPass
from hybrid3d.errors import InputError
from hybrid3d.job.role import Budget
from hybrid3d.parallel_state.layout import Layout


def read_budget(section: Any, key: str, prefix: str, layout: Layout) -> Budget:
    """Return the micro-batch size that a section sets in its keys that begin with `prefix`.

    The keys count tokens per GPU, so under CP a micro-batch has that many for each CP rank.
    """
    tokens = getattr(section, f"{prefix}max_token_len_per_gpu") * layout.cp
    is_log_prob_pass = isinstance(section, LogProbPass)
    if section.log_prob_use_dynamic_bsz if is_log_prob_pass else section.use_dynamic_bsz:
        return Budget(tokens)
    return Budget(tokens, sequences_per_rank(section, key, prefix, layout.cp_groups))


def sequences_per_rank(section: Any, key: str, prefix: str, dp: int) -> int | None:
    """Return a micro-batch's number of sequences, if that is set per GPU or over all of DP."""
    per_gpu, total = micro_batch_sizes(section, prefix)
    name = f"{key}.{prefix}micro_batch_size"
    if per_gpu and total:
        raise InputError(f"without use_dynamic_bsz, set one of {name}_per_gpu and {name}")
    if total and total % dp:
        raise InputError(f"{name}={total} sequences cannot be split over {dp} DP ranks")
    return per_gpu or (total and total // dp)
