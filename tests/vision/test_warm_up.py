"""What a GPU runs before the first step, on a model with a vision tower."""

import pytest

from hybrid3d.training.warm_up import batch_with_images
from hybrid3d.vision.tower import Tower
from tests import ranks
from tests.vision import tiny_vlm


def warm_up(world, overrides):
    """The number of passes through this rank's tower."""
    passes = []
    ranks.before(Tower, "forward", lambda *_: passes.append(1))
    with ranks.trainer_for(world, overrides) as trainer:
        engine = ranks.model(trainer.session)
        batch, _ = batch_with_images(engine.role, world)
        with engine.updating():
            engine.backward(batch, lambda output, *_: output.sum())
        with ranks.manager(trainer.session):
            ranks.generation_engine(trainer.session).internals.run_each_size()
    return len(passes)


@pytest.mark.ranks
def test_the_warm_up_runs_the_tower_on_every_rank_that_has_it(vlms, tmp_path):
    overrides = tiny_vlm.overrides(vlms("qwen3_vl"), tmp_path, tp=2)
    assert ranks.run(2, warm_up, overrides) == [1, 1]
