"""SFT's default rate suits what is trained, and every row is trained on."""

import pytest

from hybrid3d.config import load_config
from hybrid3d.config.programs import SFT
from hybrid3d.data.order import Order
from tests import tiny
from tests.forked_launcher import hybrid3d


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ([], 1e-5),
        (["model.lora_rank=8"], 1e-4),
        (["model.lora.rank=8"], 1e-4),
        (["model.lora_adapter_path=adapters"], 1e-4),
        (["model.lora_rank=8", "optim.lr=1e-3"], 1e-3),
    ],
)
def test_the_default_rate_is_higher_for_adapters_than_for_a_whole_model(settings, rate):
    assert load_config(settings, program=SFT).actor.optim.lr == rate


@pytest.mark.parametrize(("rows", "sizes"), [(7, [4, 3]), (8, [4, 4]), (3, [3])])
def test_each_epoch_draws_every_row_once_wherever_it_is_resumed(rows, sizes):
    config = load_config(["data.train_batch_size=4", "trainer.total_epochs=2"], program=SFT)
    order, batches = Order(config, rows, 0), []
    while len(batch := order.draw()):
        batches.append(batch.tolist())
        position, order = order.position, Order(config, rows, 0)
        order.resume(position, len(batches))
        assert order.total_steps == 2 * len(sizes)
    assert [*map(len, batches)] == sizes * 2
    for epoch in batches[: len(sizes)], batches[len(sizes) :]:
        assert sorted(row for batch in epoch for row in batch) == [*range(rows)]


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ["engine=megatron", "engine=fsdp data.use_dynamic_bsz=false"])
def test_a_last_batch_with_fewer_rows_than_ranks_is_trained_on(engine, models, tmp_path):
    overrides = [*tiny.sft_overrides(models("llama"), tmp_path, rows=5), *engine.split()]
    overrides += [f"data.val_files={tmp_path / 'sft.jsonl'}", "optim.lr=0"]
    ended = hybrid3d("sft", *overrides, "trainer.n_gpus_per_node=2")
    assert ended.status == 0, ended.output
    _, first, last = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    # The answers are equally long, and the weights stand still.
    assert (4 * first["train/loss"] + last["train/loss"]) / 5 == pytest.approx(last["val/loss"])
    assert last["train/grad_norm"] > 0
    assert "the best checkpoint is" in ended.output and "held-out loss" in ended.output
