"""Qwen3.5 and Gemma 3 load their towers only for data with images, and a job says what it does."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hybrid3d.cli import main
from hybrid3d.config import load_config
from hybrid3d.data import image_search
from hybrid3d.data.images import RowImages
from hybrid3d.errors import InputError
from tests import ranks, tiny
from tests.commands import command
from tests.vision import tiny_vlm

MODEL, ACTOR = "actor_rollout_ref.model", "actor_rollout_ref.actor"
QWEN3_5 = f"{MODEL}.path=Qwen/Qwen3.5-2B"
QWEN_VL = f"{MODEL}.path=Qwen/Qwen2.5-VL-3B-Instruct"


def asking(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": 'an "image"'}, *parts]}]


COLUMNS = "prompt", "messages", "rejected"
TEXT = {"prompt": asking()}
WITH_IMAGES = {
    "verl's column": {"images": [{"bytes": "AAAA", "path": None}]},
    "TRL's column": {"image": "a.png"},
    "a part": {"prompt": asking({"type": "image_url", "image_url": {"url": "a.png"}})},
    "Anthropic's part": {"prompt": asking({"type": "image", "source": {"data": "AAAA"}})},
    "SFT's messages": {"messages": asking({"type": "image", "path": "a.png"})},
    "a pair's side": {"rejected": asking({"image": "a.png"})},
}


def write(path, rows):
    if path.suffix == ".parquet":
        path.parent.mkdir(exist_ok=True)
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path, row_group_size=2)
        return str(path.parent if path.parent.name == "parts" else path)
    text = "".join(json.dumps(row) + "\n" for row in rows)
    content = text.encode("utf-16" if path.stem == "wide" else "utf-8")
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return str(path)


def has_images(name, key="images"):
    return image_search.has_images(name, RowImages(key, COLUMNS))


@pytest.mark.parametrize("row", WITH_IMAGES.values(), ids=WITH_IMAGES)
def test_an_image_in_the_last_row_is_found_in_any_kind_of_file(row, tmp_path, monkeypatch):
    monkeypatch.setattr(image_search, "CHUNK_BYTES", 5)
    for name in "a.jsonl", "a.jsonl.gz", "wide.json", "a.parquet", "parts/0.parquet":
        assert has_images(write(tmp_path / name, [TEXT] * 4 + [TEXT | row])), name


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_the_column_is_the_one_that_the_config_names(name, tmp_path):
    path = write(tmp_path / name, [TEXT | {"Bilder.groß": ["a.png"]}])
    assert has_images(path, "Bilder.groß")
    assert not has_images(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_the_rows_of_a_text_file_are_not_read(name, tmp_path, monkeypatch):
    monkeypatch.delattr(image_search, "read_rows")
    rows = [TEXT | {"images": [], "image": None}, TEXT | {"images": None}]
    assert not has_images(write(tmp_path / name, rows))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_field_named_image_elsewhere_is_no_image(name, tmp_path):
    row = {"prompt": asking({"type": "thinking", "text": "hm"}), "extra_info": {"image": "ubuntu"}}
    assert not has_images(write(tmp_path / name, [row | {"image": "ubuntu:24.04"}]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_missing_or_broken_file_is_left_to_its_reader(name, tmp_path):
    assert not has_images(str(tmp_path / name))
    (tmp_path / name).write_text('{"images": [1')
    assert not has_images(str(tmp_path / name))


@pytest.fixture
def plan(capsys):
    """plan(*arguments) is the line about the tower, and the notices."""

    def run(*arguments):
        assert main(["plan", "--gpu-memory=4096", *arguments]) == 0
        printed, notices = capsys.readouterr()
        return next((x for x in printed.splitlines() if x.startswith("vision tower")), ""), notices

    return run


def test_a_plan_has_the_tower_if_any_file_has_images_unless_the_key_decides(plan, tmp_path):
    text = write(tmp_path / "text.jsonl", [TEXT])
    pictures = write(tmp_path / "pictures.jsonl", [TEXT | {"image": "a.png"}])
    files = f"data.train_files={text}", f"data.val_files={pictures}"
    assert plan(QWEN3_5, *files)[0].endswith("parameters; trained; the critic's is trained")
    assert plan(QWEN3_5, *files, "--sft")[0].endswith("parameters; trained")
    assert "not loaded" in plan(QWEN3_5, *files, f"{MODEL}.load_vision_tower=false")[0]
    line, notices = plan(QWEN3_5, files[0])
    assert "not loaded" in line
    assert "tower" not in notices
    line, notices = plan(QWEN3_5, "data.train_files=hf://datasets/no/such")
    assert "not loaded" in line
    assert "hf://datasets/no/such was not read" in notices


def test_no_file_is_searched_for_a_model_whose_family_decides(plan, monkeypatch):
    monkeypatch.delattr(image_search, "_files")
    assert "trained" in plan(QWEN_VL, f"data.train_files={__file__}")[0]
    assert not plan(f"{MODEL}.path=Qwen/Qwen3-0.6B", f"data.train_files={__file__}")[0]


@pytest.mark.parametrize(
    ("settings", "state", "notice"),
    [
        (f"{ACTOR}.freeze_vision_tower=true", "frozen", ""),
        (f"{MODEL}.freeze_vision_tower=true", "frozen", ""),
        ("--sft model.freeze_vision_tower=true", "frozen", ""),
        ("actor_rollout_ref.ref.freeze_vision_tower=false", "trained", "is not trained"),
        (f"{MODEL}.lora_rank=8", "has LoRA adapters", ""),
        (f"{MODEL}.lora_rank=8 {MODEL}.exclude_modules=.*visual.*", "frozen", ""),
        (
            f"{MODEL}.lora={{rank:8,type:vlm_lora,freeze_vision_model:true}}",
            "frozen",
            "stays frozen",
        ),
        (f"{MODEL}.lora={{rank:8,freeze_vision_model:false}}", "frozen", "only lora.type=vlm_lora"),
        (f"{ACTOR}.megatron.overlap_param_gather=true", "trained", "overlap_param_gather"),
    ],
)
def test_the_summary_and_the_notices_say_what_becomes_of_the_tower(settings, state, notice, plan):
    grpo = (
        []
        if "--sft" in settings
        else ["algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=2"]
    )
    line, notices = plan(QWEN_VL, *grpo, *settings.split())
    assert line.endswith(f"669M parameters; {state}")
    assert notice in notices if notice else not notices


def test_keys_for_images_have_no_effect_without_a_tower(plan):
    keys = {"data.image_key": "a", "data.max_image_pixels": 9, f"{ACTOR}.freeze_vision_tower": True}
    notices = plan(QWEN3_5, *(f"{key}={value}" for key, value in keys.items()))[1]
    assert f"no effect (no vision tower is loaded): {', '.join(keys)}" in notices


@pytest.mark.parametrize(
    "setting",
    [
        f"{MODEL}.lora={{rank:8,type:vlm_lora,freeze_vision_projection:false}}",
        f"{MODEL}.modules_to_save=[visual.merger]",
        f"{ACTOR}.megatron.freeze_vision_tower=true",
    ],
)
def test_a_key_that_would_change_what_is_trained_is_not_passed_over(setting):
    with pytest.raises(InputError, match="does not support"):
        load_config([QWEN_VL, setting])


@pytest.mark.ranks
def test_all_ranks_load_the_tower_for_images_that_only_rank_0_sees(vlms, tmp_path):
    overrides = tiny_vlm.overrides(vlms("gemma3"), tmp_path, steps=1, rollout__n=2)
    printed = ranks.Launched(2, overrides, search_only_on_rank_0).succeeds()
    assert "parameters; trained" in printed
    assert any("images" in row for row in tiny.read_lines(tmp_path / "samples/1.jsonl"))


def search_only_on_rank_0(rank):
    if rank > 0:
        del image_search._files


@pytest.mark.ranks
def test_check_and_eval_load_the_tower_for_images(vlms, tmp_path):
    overrides = tiny_vlm.overrides(vlms("gemma3"), tmp_path, steps=1)
    overrides.append(f"data.val_files={tmp_path / 'pictures.jsonl'}")
    for name in "check", "eval":
        status, printed = command(name, *overrides)
        assert status == 0, printed


@pytest.mark.parametrize("name, picture", [("a.jsonl", "a.png"), ("a.parquet", {"bytes": b"a"})])
def test_pictures_under_another_name_load_the_tower_whose_reader_refuses_them(
    name, picture, tmp_path
):
    path = write(tmp_path / name, [{"prompt": "<image>Colour?", "pictures": [picture]}])
    assert has_images(path)
