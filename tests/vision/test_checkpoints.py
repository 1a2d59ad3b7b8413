"""The vision tower in checkpoints and exports, whether a run trains it or not."""

import json
import shutil

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file

from hybrid3d.checkpoint.export import export
from hybrid3d.checkpoint.weights import open_weights, read
from hybrid3d.models.families import read_model_spec
from hybrid3d.models.pieces import Region
from tests import ROOT, oracle, ranks, tiny
from tests.checkpoints import assert_same_end, stored
from tests.vision import tiny_vlm

FROZEN = {"actor__freeze_vision_tower": True}


def train(model, out, size=1, **settings):
    out.mkdir(exist_ok=True)
    overrides = tiny_vlm.overrides(model, out, trainer__save_freq=1, **settings)
    ranks.run(size, ranks.just_fit, overrides)
    return out / "run"


def tower_of(folder):
    model, report = oracle.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return {name: x for name, x in model.state_dict().items() if oracle.TOWER.search(name)}


def exported_tower(checkpoint):
    export(checkpoint, target := checkpoint.parent.parent / "export")
    names = [name for file in target.glob("*.safetensors") for name in load_file(file)]
    assert len(names) == len(set(names))
    return tower_of(target)


@pytest.mark.ranks
def test_a_trained_tower_resumes_exactly_and_only_in_a_run_that_trains_it(vlms, tmp_path):
    run = train(vlms("qwen3_vl"), tmp_path, 2, pp=2)
    assert json.loads((run / "global_step_1/checkpoint.json").read_text())["format"] == 4
    shutil.copytree(run, tmp_path / "unbroken")
    shutil.rmtree(run / "global_step_2")
    with pytest.raises(
        AssertionError, match="trained the actor's vision tower, and this one does not"
    ):
        train(vlms("qwen3_vl"), tmp_path, **FROZEN)
    train(vlms("qwen3_vl"), tmp_path, 2, pp=2)
    assert_same_end(run, tmp_path / "unbroken", step=2)


@pytest.mark.ranks
def test_a_tower_passes_whole_through_runs_that_start_from_each_others_checkpoints(vlms, tmp_path):
    """They freeze it, train it, and then do not load it at all."""
    base = vlms("gemma3")
    frozen = train(base, tmp_path / "a", steps=1, **FROZEN) / "global_step_1"
    torch.testing.assert_close(exported_tower(frozen), tower_of(base), rtol=0, atol=0)

    trained = train(frozen, tmp_path / "b", steps=1) / "global_step_1"
    changed = exported_tower(trained)
    torch.testing.assert_close(changed, tower_of(base), rtol=0, atol=0.011)  # one step of Adam
    assert sum(not x.equal(tower_of(base)[name]) for name, x in list(changed.items())[:3]) == 3

    prompts = tiny.write_prompts(tmp_path / "text.jsonl", 4)
    text = train(trained, tmp_path / "c", steps=1, data__train_files=prompts) / "global_step_1"
    assert "tower" not in json.loads((text / "checkpoint.json").read_text())
    torch.testing.assert_close(exported_tower(text), changed, rtol=0, atol=0)


@pytest.mark.ranks
def test_a_stored_checkpoint_of_format_4_exports_and_resumes(tmp_path):
    source = ROOT / "tests/format-4"
    (tmp_path / "run").mkdir()
    (tmp_path / "run/global_step_1").symlink_to(source)
    export(source, tmp_path / "model")
    before = stored(source)
    for name, tensor in tower_of(tmp_path / "model").items():
        assert tensor.equal(before["actor", "weight", name])
    after = stored(train(tmp_path / "model", tmp_path, actor__optim__lr=0) / "global_step_2")
    assert all(before[key].equal(after[key]) for key in before if key[1] == "weight")
    summary = json.loads((tmp_path / "run/global_step_2/checkpoint.json").read_text())
    assert summary["models"]["actor"]["updates"] == 2


@pytest.mark.ranks
def test_responses_in_flight_go_on_after_a_resume_unless_a_picture_has_changed(vlms, tmp_path):
    rows = tiny.read_lines(tiny_vlm.write_rows(tmp_path, 3))
    rows = [
        row | {"max_response_length": [2, 3, 4, 40 if n % 4 in (1, 2) else 5]}
        for n, row in enumerate(rows)
    ]
    overrides = tiny_vlm.overrides(
        vlms("qwen2_5_vl"),
        tmp_path,
        steps=3,
        data__train_files=tiny.write_rows(tmp_path / "tailed.jsonl", rows),
        data__max_response_length=40,
        rollout__ignore_eos=True,
        rollout__decode_steps=2,
        rollout__max_num_seqs=24,
        trainer__v1__trainer_mode="colocate_async",
        trainer__save_freq=1,
    )

    def train_from_step_1():
        for step in 2, 3:
            shutil.rmtree(tmp_path / f"run/global_step_{step}", ignore_errors=True)
        return ranks.run(1, ranks.just_fit, overrides)[0]

    train_from_step_1()
    samples = [s for step in (2, 3) for s in tiny.read_lines(tmp_path / f"samples/{step}.jsonl")]
    assert any(s["versions"][0] == 0 < s["versions"][-1] and s.get("images") for s in samples)
    shutil.copytree(tmp_path / "run", tmp_path / "unbroken")
    assert "go on where they stopped" in train_from_step_1()
    assert_same_end(tmp_path / "run", tmp_path / "unbroken", step=3)
    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert max(row.get("rollout/logprob_diff_max", 0) for row in metrics) < 1e-4

    for path in tmp_path.glob("*.png"):
        PIL.Image.open(path).rotate(180).save(path)
    overrides = [each for each in overrides if "total_training_steps" not in each]
    assert "go on where they stopped" not in train_from_step_1()


def tensors_of(folder):
    model = read_model_spec(folder).with_tower()
    files = open_weights(folder, model)
    return {name: read(files, Region.whole(name, shape)) for name, shape in model.shapes().items()}


def as_published(family, name, tensor):
    """Rename or transpose a tensor of today's transformers as the family's first files have it."""
    if family == "qwen3_vl_moe":
        return name, tensor.mT.contiguous() if ".experts." in name else tensor
    if family == "qwen2_5_vl":
        return name.replace("model.visual", "visual").replace(".language_model", ""), tensor
    name = name.replace("model.vision_tower", "vision_tower.vision_model")
    name = name.replace("model.multi_modal", "multi_modal")
    name = name.replace("model.language_model", "language_model.model")
    return name.replace("lm_head", "language_model.lm_head"), tensor


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe", "gemma3"])
def test_files_read_alike_as_published_and_as_transformers_holds_them(family, vlms, tmp_path):
    state = oracle.load(vlms(family)).state_dict()
    folders = [shutil.copytree(vlms(family), tmp_path / name) for name in ("held", "published")]
    save_file(state, folders[0] / "model.safetensors")
    published = dict(as_published(family, *each) for each in state.items())
    save_file(published, folders[1] / "model.safetensors")
    if family == "qwen2_5_vl":  # Its config.json has no text_config, and calls the RoPE `mrope`.
        config = json.loads((folders[1] / "config.json").read_text())
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        config = text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
        (folders[1] / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(oracle.load(folders[1]).state_dict(), state, rtol=0, atol=0)
    assert read_model_spec(folders[0]) == read_model_spec(folders[1])
    torch.testing.assert_close(*map(tensors_of, folders), rtol=0, atol=0)
    expected = oracle.as_stored(oracle.load(vlms(family)))
    found = tensors_of(folders[1])
    assert all(found[name].flatten().equal(x.flatten()) for name, x in expected.items())
