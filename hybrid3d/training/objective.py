"""Turns a loss function into a number to differentiate, and into the metrics that it logs."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hybrid3d.batch.aggregation import aggregation_weights
from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.ragged import Ragged
from hybrid3d.job.role import Role
from hybrid3d.training.outputs import name_outputs

Metrics = dict[str, float]


class Terms(NamedTuple):
    """A loss that has weighted its own items, and values to log under their full names."""

    loss: Tensor  # It has an item per token or group, and their sum over the batch is the loss.
    sums: Mapping[str, Tensor] = {}  # These are logged as their sums over the batch.
    means: Mapping[str, Tensor] = {}
    extremes: Mapping[str, Tensor] = {}  # These are logged as NAME_min and NAME_max.


class LossInput(PerToken):
    """What a loss gets: some whole samples' outputs, and their part of each column by its name."""

    log_probs: Tensor  # This and the entropy are a language model's.
    entropy: Tensor
    values: Tensor  # of a critic or a reward model
    responses: Ragged
    groups: Ragged  # Only a loss per group has these.


Loss = Callable[[LossInput], Tensor | tuple[Tensor, Mapping[str, Any]] | Terms]
Per = Literal["token", "group"]


def token_weights(batch: Batch, mode: str, scale: float) -> Tensor:
    """Return the weight of each of this rank's tokens in the batch's loss."""
    return batch.responses.spread(aggregation_weights(mode, batch.lengths, scale))


class Objective:
    """A loss on one batch. Its metrics are named under `section`.

    The function is called on the device for each micro-batch's gradient, and once more on the CPU
    for the logs. A loss per token needs the column `weights`. A loss per group is averaged over the
    batch's groups, and each micro-batch then holds whole groups.
    """

    def __init__(self, loss: Loss, per: Per, batch: Batch, role: Role, section: str) -> None:
        if per not in ("token", "group"):
            raise ValueError(f'per must be "token" or "group", not {per!r}')
        self.whole_groups = per == "group"
        if self.whole_groups and (len(batch.samples) > len(batch) or not batch.lengths.all()):
            raise ValueError(
                "a loss per group needs each response to be one sequence, with a token to train on"
            )
        self.batch = batch.by_sample()
        self._loss = loss
        self._role = role
        self._section = section

    def of_micro_batch(
        self, rows: Tensor, columns: PerToken, responses: Ragged, groups: Ragged | None
    ) -> Tensor:
        """Return a micro-batch's share of the batch's loss."""
        if not rows.shape[1]:  # This micro-batch only keeps its rank in step with the others.
            return rows.sum()
        outputs = name_outputs(rows, self._role, backward=True)
        loss = self._terms(_merged(columns, outputs), responses, groups).loss
        if not loss.requires_grad:
            first, *_ = vars(outputs)
            raise ValueError(f"the loss has no gradient: compute it from `{first}`")
        return loss.sum()

    def metrics(self, outputs: PerToken) -> Metrics:
        """Return what the loss logs for these outputs, over all ranks. A collective."""
        columns = _merged(self.batch.tokens, outputs)
        if not self.whole_groups:
            return self._token_metrics(columns)
        whole = self.batch.gather_on_rank0(columns)  # A group's responses may have several owners.
        return self.batch.world.broadcast_from_rank0(lambda: self._group_metrics(whole))

    def _terms(self, columns: PerToken, responses: Ragged, groups: Ragged | None) -> Terms:
        x = LossInput(**vars(columns), responses=responses)
        if groups:
            x.groups = groups
        result = self._loss(x)
        item = "group" if groups else "token"
        count = len(groups.lengths) if groups else len(responses.run)
        if isinstance(result, Terms):
            # A mean over these items would change with the size of a micro-batch.
            for values in result.loss, *result.sums.values():
                _check_shape(values, count, item)
            return result
        loss, logged = result if isinstance(result, tuple) else (result, {})
        _check_shape(loss, count, item)
        loss = loss / len(self.batch.groups.lengths) if groups else loss * columns.weights
        means = {f"{self._section}/{name}": torch.as_tensor(v) for name, v in logged.items()}
        return Terms(loss, {f"{self._section}/loss": loss}, means)

    def _token_metrics(self, columns: PerToken) -> Metrics:
        batch = self.batch
        count = batch.num_tokens
        logged = {}
        if count:
            terms = self._terms(columns, Ragged(batch.lengths[batch.own]), None)
            kinds = {"mean": terms.means, "sum": terms.sums, "extremes": terms.extremes}
            for kind, named in kinds.items():
                for name, values in named.items():
                    if values.shape != (count,):
                        values = values.float().mean().expand(count)
                    logged[f"{kind} {name}"] = values
        metrics = Metrics()
        for key, summary in batch.summarize(logged).items():
            kind, _, name = key.partition(" ")
            if kind == "extremes":
                metrics[f"{name}_min"] = summary.min
                metrics[f"{name}_max"] = summary.max
            else:
                metrics[name] = getattr(summary, kind)
        return metrics

    def _group_metrics(self, whole: PerToken) -> Metrics:
        terms = self._terms(whole, Ragged(self.batch.lengths), self.batch.groups)
        metrics = {name: values.double().sum().item() for name, values in terms.sums.items()}
        metrics |= {name: values.double().mean().item() for name, values in terms.means.items()}
        for name, values in terms.extremes.items():
            metrics[f"{name}_min"] = values.min().item()
            metrics[f"{name}_max"] = values.max().item()
        return metrics


def _merged(columns: PerToken, outputs: PerToken) -> PerToken:
    return PerToken(**vars(columns) | vars(outputs))


def _check_shape(loss: Tensor, count: int, item: str) -> None:
    if loss.shape != (count,):
        raise ValueError(f"the loss must have one item per {item}; hybrid3d aggregates them")
