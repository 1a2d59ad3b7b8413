"""The warm-up must meet whatever the first step would allocate or tune."""

from dataclasses import replace

import pytest
import torch

from hybrid3d.config import load_config
from hybrid3d.job.job import resolve
from hybrid3d.job.role import Budget
from hybrid3d.training.micro_batches import padded_lengths, plan_micro_batches
from hybrid3d.training.packing import pack
from hybrid3d.training.sharing import Sharing
from hybrid3d.training.warm_up import warm_up_batches
from tests import ranks

budgets = pytest.mark.parametrize("budget", [Budget(16384), Budget(16384, sequences=4)])


def first_micro_batches(role, budget, world):
    """Each rank's first micro-batch of the warm-up."""
    batch, budget = warm_up_batches(role, budget, world)[0]
    samples, layout = batch.samples, role.layout
    first_tokens = [index * each.length for index, each in enumerate(samples)]
    by_group = plan_micro_batches(samples, budget, layout, Sharing.TREE)
    for rank in range(layout.size):
        plans, own = by_group[layout.cp_group(rank)], layout.own_tokens(rank)
        length = padded_lengths(samples, plans, layout)[0]
        yield pack(samples, first_tokens, plans[0], length, torch.device("cpu"), own_run=own)


@budgets
@pytest.mark.parametrize(
    ("size", "layout"), [(8, {}), (4, {"cp": 4}), (8, {"tp": 2, "cp": 2}), (8, {"pp": 2, "cp": 2})]
)
def test_every_rank_has_trained_tokens(size, layout, budget, models, job):
    role = resolve(load_config(job(models("qwen2"), **layout)), size).actor
    assert all(len(batch.labels) for batch in first_micro_batches(role, budget, ranks.ALONE))


@budgets
def test_recurrent_layers_are_tuned_on_thousands_of_tokens(budget, models, job):
    role = resolve(load_config(job(models("qwen3_next"))), 2).actor
    on_a_gpu = replace(ranks.ALONE, device=torch.device("cuda"))
    assert [len(each.labels) for each in first_micro_batches(role, budget, on_a_gpu)] == [4096] * 2


@budgets
def test_recurrent_layers_of_every_rank_also_start_from_a_shared_prompt(budget, models, job):
    role = resolve(load_config(job(models("qwen3_next"))), 2).actor
    on_a_gpu = replace(ranks.ALONE, device=torch.device("cuda"))
    _, (batch, budget) = warm_up_batches(role, budget, on_a_gpu)
    for (plan,) in plan_micro_batches(batch.samples, budget, role.layout, Sharing.TRUNK):
        assert [branch.shared for branch in plan] == [0, 128] * 8
