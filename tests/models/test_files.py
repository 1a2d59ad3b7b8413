"""Each stored form of a model's weights is read as transformers reads it, and exported whole."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hybrid3d.chat.tokenizer import batch_decoder, load_tokenizer
from hybrid3d.checkpoint.export import export
from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.models.families import read_model_spec
from hybrid3d.models.files import model_files
from hybrid3d.models.hf_config import read_json
from hybrid3d.models.pieces import Region
from tests import oracle, ranks, tiny


def assert_reads_as(folder, expected):
    """Whole, and from the middle of a matrix, as a TP rank would."""
    model = read_model_spec(folder)
    files = model_files(folder, model)
    assert model.shapes().keys() - model.constants().keys() == expected.keys()
    for name, tensor in expected.items():
        want, whole = tensor.float().reshape(len(tensor), -1), Region.whole(name, tensor.shape)
        for part in whole, whole._replace(top=whole.rows // 2, left=whole.columns // 3):
            files.read_into(part, got := torch.empty(part.rows, part.columns))
            assert got.equal(want[part.top :, part.left :]), name


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | changes))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_5_moe", "gemma3"])
@pytest.mark.parametrize("original_format", [True, False])
def test_whatever_transformers_saves_is_read(family, original_format, models, tmp_path):
    model = oracle.load(models(family))
    model.save_pretrained(tmp_path, save_original_format=original_format)
    assert_reads_as(tmp_path, oracle.as_stored(model))


def test_mxfp4_experts_are_read_as_transformers_dequantises_them(models, tmp_path):
    source = models("gpt_oss", hidden_size=64, intermediate_size=96)
    model, tensors = oracle.load(source), load_file(source / "model.safetensors")
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(115, 130, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(source / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_reads_as(tmp_path, oracle.as_stored(model))

    del tensors[f"{name}_scales"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="_scales is missing"):
        model_files(tmp_path, read_model_spec(tmp_path))


@pytest.mark.ranks
def test_a_prediction_layer_passes_through_a_resumed_run_to_the_export(models, job, tmp_path):
    folder = shutil.copytree(models("glm4_moe"), tmp_path / "model")
    layer = {f"model.layers.3.{name}.weight": torch.randn(4, 2) for name in ("eh_proj", "enorm")}
    save_file(layer, folder / "prediction.safetensors")
    edit_config(folder, num_nextn_predict_layers=1)
    for steps in 1, 2:
        logged = ranks.run(1, ranks.just_fit, job(folder, steps=steps, trainer__save_freq=1))
        assert "2 tensors, such as model.layers.3.eh_proj.weight" in logged[0]
    shutil.rmtree(folder)
    export(tmp_path / "run/global_step_2", out := tmp_path / "export")
    index = read_json(out / "model.safetensors.index.json")["weight_map"]
    assert all(load_file(out / index[name])[name].equal(layer[name]) for name in layer)
    assert read_json(out / "config.json")["num_nextn_predict_layers"] == 1
    assert model_files(out, read_model_spec(out)).untrained() == list(layer)


def test_override_config_reaches_a_nested_text_model_and_names_what_has_no_effect(models, job):
    changes = {"model__override_config__sliding_window": 5, "model__override_config__windw": 3}
    resolved = resolve(load_config(job(models("gemma3"), **changes)), 1)
    assert [x.mixer.sliding_window for x in resolved.actor.model.layers] == [5, None, 5]
    assert resolved.actor.model.vllm_config()["sliding_window"] == 5
    (notice,) = resolved.notices()
    assert notice.endswith("): actor_rollout_ref.model.override_config.windw")
    with pytest.raises(InputError, match=r"with override_config: .*hidden_size must be"):
        resolve(load_config(job(models("gemma3"), model__override_config__hidden_size=-1)), 1)


KIMI_TOKENIZER = """
from pathlib import Path
from transformers import PreTrainedTokenizer

Path({marker!r}).touch()


class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_size = 128

    def get_vocab(self):
        return {{chr(index): index for index in range(128)}}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return ord(token)

    def _convert_id_to_token(self, index):
        return chr(index)

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)
"""


def test_kimis_tokenizer_code_runs_only_if_it_is_trusted(models, tmp_path, monkeypatch):
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    folder, marker = tmp_path / "model", tmp_path / "ran"
    folder.mkdir()
    shutil.copy(models("kimi_k2") / "config.json", folder)
    (folder / "tokenization_kimi.py").write_text(KIMI_TOKENIZER.format(marker=str(marker)))
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "chat_template": tiny.TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="trust_remote_code"):
        load_tokenizer(folder, False)
    assert not marker.exists()
    tokenizer = load_tokenizer(folder, True)
    assert tokenizer.encode("hi", add_special_tokens=False) == [104, 105]
    assert batch_decoder(tokenizer)([np.array([104, 105, 500])]) == ["hi"]
