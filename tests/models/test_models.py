"""A model's config, tensors and tokenizer are used as they were meant, or refused."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from hybrid3d.chat.files import load_chat_format
from hybrid3d.chat.tokenizer import (
    batch_decoder,
    correct_tokenizer_class,
    decoder,
    load_tokenizer,
)
from hybrid3d.errors import InputError
from hybrid3d.models.families import FAMILIES, describe, read_model_spec
from hybrid3d.models.files import model_files
from hybrid3d.models.hf_config import read_json
from hybrid3d.models.layer import Sublayer
from tests import ranks, tiny

TEXT = "What is 12345 + 3?\n  It's café."
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def write_byte_level_tokenizer(folder, model_type, **config):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    backend.save(str(folder / "tokenizer.json"))
    config["chat_template"] = tiny.TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return backend


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "deepseek_v3"])
@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_the_ids_are_those_of_tokenizer_json(model_type, name, tmp_path):
    backend = write_byte_level_tokenizer(
        tmp_path, model_type, tokenizer_class=name, eos_token="</s>"
    )
    tokenizers_in_use = [load_tokenizer(tmp_path, False)]
    correct_tokenizer_class(tmp_path)
    if model_type != "qwen2":  # for which AutoTokenizer ignores the class in the config
        tokenizers_in_use.append(transformers.AutoTokenizer.from_pretrained(tmp_path))
    for tokenizer in tokenizers_in_use:
        ids = tokenizer.encode(TEXT, add_special_tokens=False)
        assert ids == backend.encode(TEXT).ids
        assert tokenizer.decode([*ids, 0], skip_special_tokens=True) == TEXT


def test_a_batch_is_decoded_as_each_response_would_be_alone(tmp_path):
    write_byte_level_tokenizer(tmp_path, "llama", eos_token="</s>")
    tokenizer = load_tokenizer(tmp_path, False)
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    responses = [np.array(each, np.int32) for each in ([*ids, len(tokenizer) + 5, 0], [], ids[:-2])]
    assert batch_decoder(tokenizer)(responses) == [TEXT, "", decoder(tokenizer)(responses[2])]


def test_a_tokenizer_class_still_gives_its_default_eos(tmp_path):
    backend = write_byte_level_tokenizer(tmp_path, "llama", tokenizer_class="LlamaTokenizerFast")
    # transformers ignores this class for a byte-level tokenizer.
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert load_chat_format(tmp_path).stop_ids == [0]


def test_an_export_keeps_a_tokenizer_class_that_is_right(tmp_path):
    tiny.write_tokenizer(tmp_path)
    before = (tmp_path / "tokenizer_config.json").read_text()
    correct_tokenizer_class(tmp_path)
    assert (tmp_path / "tokenizer_config.json").read_text() == before


TEXT_MODELS = {family: f"{family}_text" for family in tiny.VISION}
TEXT_MODELS |= {"qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3", "qwen3_vl_moe": "qwen3_moe"}
TEXT_MODELS |= {"idefics3": "llama", "smolvlm": "llama"}


def config(family="llama", **changes):
    if family == "qwen2_5_vl":
        changes["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    if family in TEXT_MODELS:
        return {"model_type": family, "text_config": config(TEXT_MODELS[family], **changes)}
    own = tiny.config_of("deepseek_v3" if family == "kimi_k2" else family)
    return own | {"model_type": family} | changes


ROPES = [
    {"rope_scaling": YARN | {"attn_factor": 0.878}, "rope_theta": 1e6},
    {"rope_scaling": YARN, "max_position_embeddings": 64},  # as Qwen's model cards say to set it
    {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}},
    {"rope_scaling": YARN, "original_max_position_embeddings": 32},
    {"rope_scaling": {"type": "linear", "factor": 2.0, "attn_factor": 3.0}},
    {"rope_scaling": LLAMA3},
    {"model_type": "qwen3"},
]


def compare_ropes(world, folder):
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import get_rope

    from hybrid3d.models.rope_table import rope_table
    from hybrid3d.rollout.vllm.models import register_model_class

    register_model_class("LlamaForCausalLM")
    register_model_class("Qwen3ForCausalLM")
    for changes in ROPES:
        settings = config(head_dim=16, architectures=["LlamaForCausalLM"], **changes)
        (folder / "config.json").write_text(json.dumps(settings))
        model = read_model_spec(folder)
        (folder / "config.json").write_text(json.dumps(model.vllm_config()))
        longest = {"max_model_len": model.max_positions}
        theirs = ModelConfig(str(folder), skip_tokenizer_init=True, dtype="float32", **longest)
        with set_current_vllm_config(VllmConfig(model_config=theirs)):
            want = get_rope(16, 256, rope_parameters=theirs.hf_config.rope_parameters).cos_sin_cache
        got = rope_table(model.layers[0].mixer.rope, model.max_positions, world.device)
        assert got.shape == want.shape and torch.allclose(got, want, atol=1e-4), changes


@pytest.mark.ranks
def test_the_trainers_rope_is_vllms(tmp_path):
    ranks.run(1, compare_ropes, tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "name"),
    [
        ("llama", {"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ("llama", {"rope_scaling": YARN | {"apply_yarn_scaling": False}}, "apply_yarn_scaling"),
        ("deepseek_v3", {"rope_scaling": YARN | {"attn_factor": 0.9}}, "attn_factor"),
        ("llama", {"rope_scaling": YARN | {"beta_fast": None}}, "beta_fast"),
        ("llama", {"rope_scaling": YARN | {"mscale": 1, "mscale_all_dim": 1}}, "mscale"),
        ("llama", {"rope_scaling": YARN | {"type": "linear"}}, "contradicts"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling"),
        ("llama", {"rope_parameters": {"rope_dim": 2}}, "rope_dim"),
        ("llama", {"rotary_pct": 0.5}, "rotary_pct"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"bias": True}, "bias"),
        ("llama", {"logit_scale": 0.5}, "logit_scale"),
        ("qwen2", {"qk_norm": True}, "qk_norm"),
        ("qwen3", {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 1e6}}, "rope_theta"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "full_attention"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 8}, "shared_expert"),
        ("deepseek_v3", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("deepseek_v3", {"rope_interleave": None}, "rope_interleave"),
        ("deepseek_v3", {"index_topk": 8}, "index_topk"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "all layers or in none"),
        ("qwen3_moe", {"mlp_only_layers": [0, 1, 2]}, "no layer with experts"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}, "text_config: .*attention layer"),
        ("qwen3_next", {"layer_types": ["full_attention"]}, "each of the 3 layers"),
        ("qwen3_next", {"linear_num_value_heads": 3}, "linear_num_value_heads"),
        ("glm4_moe", {"partial_rotary_factor": 0.2}, "cannot rotate 3"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "softcapping"),
        ("olmo3", {"sliding_window": None}, "sliding_window must be set"),
        ("olmo3", {"rope_theta": 1e4}, "each layer type"),
    ],
)
def test_a_setting_that_the_engines_read_differently_is_refused(family, changes, name):
    with pytest.raises(InputError, match=name):
        describe(config(family, **changes))


def test_settings_without_effect_are_accepted():
    for family, changes in (
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "rope_scaling": None}),
        ("llama", {"sliding_window": 256, "layer_types": ["full_attention"] * 3}),
        ("llama", {"rope_scaling": {"rope_type": "default"}, "rope_parameters": {"factor": 1}}),
    ):
        assert describe(config(family, **changes)) == describe(config(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_spec_is_hashable_and_compares_by_its_layers(family):
    model, again = describe(config(family)), describe(config(family))
    assert model == again and len({model, again}) == 1
    assert model != describe(config(family, num_hidden_layers=4, layer_types=None))
    assert model != describe(config(family, intermediate_size=64, moe_intermediate_size=64))


def test_a_token_is_multiplied_by_only_its_own_experts():
    moe = describe(config("deepseek_v3")).moe
    every_expert = Sublayer.flops_per_token(moe, 32)
    unused = (moe.num_experts - moe.top_k) * 3 * moe.intermediate_size * 32
    assert moe.flops_per_token(32) == every_expert - 2 * unused


def test_two_ropes_are_equal_only_if_their_functions_are():
    def rope(scaling, **changes):
        return describe(config(rope_scaling=scaling, **changes)).layers[0].mixer.rope

    for scaling in None, YARN, {"type": "linear", "factor": 2}:
        assert rope(scaling) == rope(scaling, max_position_embeddings=999)
    for scaling in LLAMA3, {"rope_type": "yarn", "factor": 2}:  # the original length is left out
        assert rope(scaling) != rope(scaling, max_position_embeddings=999)
    assert rope(YARN) == rope(YARN | {"beta_fast": 32.0, "rope_theta": 10000, "finetuned": True})
    for change in {"attn_factor": 0.9}, {"beta_slow": 2}, {"truncate": False}:
        assert rope(YARN) != rope(YARN | change)
    assert rope(LLAMA3) != rope(LLAMA3 | {"low_freq_factor": 2.0})


@pytest.fixture
def check(models, tmp_path):
    """check(family, tensors, **changes) reads a model with more tensors, or another config."""

    def check(family, tensors, head="tokens", **changes):
        folder = shutil.copytree(models(family), tmp_path / "model", dirs_exist_ok=True)
        weights = load_file(models(family) / "model.safetensors") | tensors
        save_file(weights, folder / "model.safetensors")
        model = describe(read_json(folder / "config.json") | changes, head)
        model_files(folder, model, ["score.weight", "score.bias"])

    return check


def test_a_tied_models_stored_head_must_equal_its_embedding(check, models):
    head = load_file(models("llama") / "model.safetensors")["model.embed_tokens.weight"].clone()
    check("llama", {"lm_head.weight": head}, tie_word_embeddings=True)
    head[-1, -1] += 1
    with pytest.raises(InputError, match=r"tie_word_embeddings=true, but lm_head\.weight differs"):
        check("llama", {"lm_head.weight": head}, tie_word_embeddings=True)
    check("llama", {"lm_head.weight": head}, "scalar", tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("family", "tensors", "changes", "name"),
    [
        ("llama", {"lm_head.bias": torch.ones(101)}, {}, "lm_head.bias"),
        ("llama", {"v_head.summary.weight": torch.ones(1, 32)}, {"head": "scalar"}, "v_head"),
        ("llama", {}, {"num_hidden_layers": 2}, "layers.2"),
        ("qwen2", {}, {"model_type": "llama"}, "k_proj.bias"),
        ("qwen3", {}, {"model_type": "llama"}, "k_norm"),
    ],
)
def test_a_tensor_that_would_be_ignored_is_refused(family, tensors, changes, name, check):
    with pytest.raises(InputError, match=f"{name}.* would be ignored"):
        check(family, tensors, **changes)


def test_rope_buffers_and_the_prediction_layer_may_be_left_out(check):
    check("llama", {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    layer = {f"model.layers.3.{name}.weight": torch.ones(2) for name in ("eh_proj", "enorm")}
    for count in 0, 1:
        check("deepseek_v3", layer, num_nextn_predict_layers=count)


def test_two_copies_of_the_weights_are_refused(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    shutil.copy(folder / "model.safetensors", folder / "old.safetensors")
    with pytest.raises(InputError, match=r"in both model\.safetensors and old\.safetensors"):
        model_files(folder, read_model_spec(folder))
    index = {"weight_map": {"lm_head.weight": "old.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"does not list model\.safetensors"):
        model_files(folder, read_model_spec(folder))
