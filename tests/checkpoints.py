"""Reading and comparing what runs have stored."""

from dataclasses import replace

import torch

from hybrid3d.checkpoint.format import KINDS, checkpoint_files, read_summary
from hybrid3d.checkpoint.weights import saved_model
from hybrid3d.models.families import read_model_spec
from hybrid3d.models.pieces import Region
from hybrid3d.models.spec import SCORE
from tests import ranks, tiny


def stored(checkpoint):
    """Every whole tensor of every kind and model."""
    tensors = {}
    for role in (path.parent.name for path in checkpoint.glob("*/huggingface")):
        model = saved_model(checkpoint)
        if role == "critic":
            model = read_model_spec(checkpoint / role / "huggingface", "scalar")
        shapes = model.shapes()
        if role == "actor" and (lora := read_summary(checkpoint).lora):
            adapted = replace(model, lora=lora.config).shapes()
            shapes = {name: adapted[name] for name in adapted.keys() - (shapes.keys() - {SCORE})}
        for kind in KINDS:
            files = checkpoint_files(checkpoint, role, kind)
            for name, shape in shapes.items():
                tensors[role, kind, name] = torch.empty(shape)
                files.read_into(Region.whole(name, shape), tensors[role, kind, name])
    return tensors


def learning(folder):
    """The metrics that do not depend on the clock."""
    kinds = "step", "actor/", "critic/", "training/", "rollout/logprob", "response_length/"
    rows = tiny.read_lines(folder / "metrics.jsonl")
    return [{k: v for k, v in row.items() if k.startswith(kinds)} for row in rows]


def assert_same_end(folder, unbroken, step=6):
    ends = (stored(each / f"global_step_{step}") for each in (folder, unbroken))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert learning(folder) == learning(unbroken)


def resume_and_save(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        ranks.save_again(trainer.session)
        ranks.loop(trainer).fit()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
