"""Images under LoRA and with a critic, against PEFT and transformers."""

import copy
import json
import shutil

import peft
import pytest
import torch

from hybrid3d.chat.files import actors_chat_format
from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from tests import adapters, oracle, ranks, tiny
from tests.layouts import FSDP, RECOMPUTE
from tests.vision import oracle as vision_oracle
from tests.vision import tiny_vlm
from tests.vision.formats import encoded, processor_of

TEXT_ALONE = r".*language_model.*_proj"
ADAPTED = {
    "TP2.PP2-2": (4, "qwen3_vl", "all-linear", {"tp": 2, "pp": 2, "gen_tp": 2} | RECOMPUTE),
    "FSDP": (2, "idefics3", "all-linear", FSDP),
    "a frozen tower": (1, "qwen2_5_vl", TEXT_ALONE, {"actor__freeze_vision_tower": True}),
}


def follow(plain, out):
    for step in 1, 2:
        plain.step(plain.with_pixels(tiny.read_lines(out / f"samples/{step}.jsonl")))
    metrics = tiny.read_lines(out / "run/metrics.jsonl")
    assert max(row["rollout/logprob_diff_max"] for row in metrics) < 1e-4


@pytest.mark.ranks
@pytest.mark.parametrize("layout", ADAPTED)
def test_a_run_with_adapters_equals_pefts(layout, vlms, tmp_path):
    size, family, targets, settings = ADAPTED[layout]
    base = vlms(family)
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=3, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(vision_oracle.load(base), lora)
    adapted.save_pretrained(tmp_path / "adapters")
    overrides = tiny_vlm.overrides(
        base,
        tmp_path,
        model__lora_adapter_path=tmp_path / "adapters",
        actor__ppo_mini_batch_size=2,
        **adapters.TWO_STEPS | settings,
    )
    results = ranks.run(size, ranks.fit, overrides)

    plain = vision_oracle.Run(load_config(overrides), adapted)
    plain.reference = copy.deepcopy(adapted)
    follow(plain, tmp_path)
    expected = plain.gradients["actor"]
    assert any(map(oracle.TOWER.search, expected[0])) == (targets == "all-linear")
    oracle.assert_same_gradients([r["gradients"]["actor"] for r in results], expected)

    row = tiny.read_lines(tmp_path / "pictures.jsonl")[2]
    ids, pixels = vision_oracle.processed(base, vision_oracle.messages_of(row))
    inputs = vision_oracle.inputs_of(adapted, ids, [30], pixels)
    adapters.assert_both_exports_equal(
        adapted, base, tmp_path, vision_oracle.load, lambda model: model(**inputs).logits
    )


@pytest.mark.ranks
def test_a_critic_trains_its_own_tower(vlms, tmp_path):
    overrides = tiny_vlm.overrides(
        vlms("qwen2_5_vl"),
        tmp_path,
        algorithm__adv_estimator="gae",
        actor__freeze_vision_tower=True,
        critic__optim__lr=1e-2,
        critic__optim__eps=1e-2,
        trainer__save_freq=2,
    )
    results = ranks.run(2, ranks.fit, overrides)
    plain = vision_oracle.Run(load_config(overrides))
    follow(plain, tmp_path)
    assert plain.gradients["critic"][-1]["model.visual.merger.mlp.0.weight"].any()
    for name, expected in plain.gradients.items():
        oracle.assert_same_gradients([r["gradients"][name] for r in results], expected)
    with pytest.raises(AssertionError, match="trained the critic's vision tower"):
        ranks.run(1, ranks.just_fit, [*overrides, "critic.freeze_vision_tower=true"])


def adapted_modules(overrides):
    return resolve(load_config(overrides), 1).actor.model.lora.targets


@pytest.mark.parametrize(
    "settings, in_tower",
    [
        ({"model__lora_rank": 2}, True),
        ({"model__lora_rank": 2, "model__exclude_modules": "'.*visual.*'"}, False),
        ({"model__lora_rank": 2, "actor__freeze_vision_tower": True}, False),
        ({"model__lora__rank": 2}, False),  # Its default targets are names in this tower too.
    ],
)
def test_the_tower_gets_adapters_as_in_peft_unless_it_is_frozen(settings, in_tower, vlms, tmp_path):
    targets = adapted_modules(tiny_vlm.overrides(vlms("qwen3_vl"), tmp_path, **settings))
    assert ("model.visual.blocks.0.mlp.linear_fc1" in targets) == in_tower
    assert "model.layers.0.mlp.up_proj" in targets


def test_a_critic_that_cannot_see_the_images_is_refused(vlms, models, tmp_path):
    critic = models("qwen2", vocab_size=tiny_vlm.VOCABULARY)
    settings = {"algorithm__adv_estimator": "gae", "critic__model__path": critic}
    overrides = tiny_vlm.overrides(vlms("qwen2_5_vl"), tmp_path, **settings)
    with pytest.raises(InputError, match=r"critic\.model\.path: the model must read images"):
        resolve(load_config(overrides), 1)


def test_a_first_stage_without_deepstacks_layers_is_refused(vlms, tmp_path):
    overrides = tiny_vlm.overrides(vlms("qwen3_vl"), tmp_path, pp=4)
    with pytest.raises(InputError, match="first pipeline stage needs 2 layers"):
        resolve(load_config(overrides), 4)


@pytest.mark.parametrize(
    "settings, key",
    [
        ({"rollout__max_num_batched_tokens": 3, "rollout__max_num_seqs": 3}, "batched_tokens"),
        ({"model__override_config__sliding_window": 3}, "sliding_window"),
    ],
)
def test_gemmas_image_tokens_must_be_able_to_see_each_other(settings, key, vlms, tmp_path):
    overrides = tiny_vlm.overrides(
        vlms("gemma3"), tmp_path, model__load_vision_tower=True, **settings
    )
    with pytest.raises(InputError, match=f"{key} must hold an image's 4 tokens"):
        resolve(load_config(overrides), 1)


def test_tiles_that_the_tower_would_make_other_tokens_of_are_refused(vlms, tmp_path):
    folder = shutil.copytree(vlms("idefics3"), tmp_path / "model")
    settings = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").write_text(json.dumps(settings | {"image_seq_len": 5}))
    with pytest.raises(InputError, match=r"row 1: the model's processor.*and the tower needs"):
        processor_of(folder).image("row 1", encoded(tiny_vlm.picture(0)))


def test_adapters_bring_the_processor_that_they_were_saved_with(vlms, tmp_path):
    base = vlms("qwen3_vl")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(oracle.load(base), lora).save_pretrained(tmp_path / "adapters")
    larger = tiny_vlm.make_processor("qwen3_vl")
    larger.image_processor.size = {"shortest_edge": 32, "longest_edge": 800}
    larger.save_pretrained(tmp_path / "adapters")
    config = load_config(
        tiny_vlm.overrides(base, tmp_path, model__lora_adapter_path=tmp_path / "adapters")
    )
    chat = actors_chat_format(base, config, resolve(config, 1).actor.processor)
    chat.write_files(saved := shutil.copytree(base, tmp_path / "saved"))
    picture = encoded(tiny_vlm.picture(0, 40, 20))
    processors = processor_of(base), chat.processor, processor_of(saved)
    assert [each.image("it", picture).tokens.total for each in processors] == [10, 50, 50]
