"""Names the rows that a model's head gives, each of which has a value per trained token."""

from torch import Tensor

from hybrid3d.batch.batch import PerToken
from hybrid3d.job.role import Role

# A column of this name, as [tokens, k], asks for the log-probs of k more ids at each token.
OTHER_IDS = "other_ids"


def count_rows(role: Role, columns: PerToken, backward: bool) -> int:
    if role.model.head != "tokens":
        return 1
    rows = 2
    if role.top_k.k:
        rows += 2 * role.top_k.k
    elif hasattr(columns, OTHER_IDS):
        rows += getattr(columns, OTHER_IDS).shape[1]
    if role.sum_pi_squared and not backward:
        rows += 1
    return rows


def name_outputs(rows: Tensor, role: Role, backward: bool) -> PerToken:
    """Return the outputs of a pass by name. `backward` says whether that pass had a loss."""
    if role.model.head != "tokens":
        return PerToken(values=rows[0])
    outputs = PerToken(log_probs=rows[0], entropy=rows[1])
    if role.sum_pi_squared and not backward:
        outputs.sum_pi_squared = rows[-1]
        rows = rows[:-1]
    if k := role.top_k.k:
        outputs.top_k_log_probs = rows[2 : 2 + k].T
        outputs.top_k_ids = rows[2 + k :].T.long()
    elif len(rows) > 2:
        outputs.other_log_probs = rows[2:].T
    return outputs
