"""A model's template, tokenizer and stop tokens, through the files that carry them."""

import json
import shutil

import pytest
import transformers

from hybrid3d.chat.files import actors_chat_format, load_chat_format
from hybrid3d.checkpoint.export import export
from hybrid3d.checkpoint.format import checksum, copy_side_files
from hybrid3d.config import load_config
from tests import ROOT
from tests.chat import real


@pytest.fixture
def base(tmp_path):
    """A base model's files, with ChatML's template and another EOS."""
    tokenizer, folder = real.tokenizer_for("qwen2_5"), tmp_path / "base"
    tokenizer.save_pretrained(folder)
    config = {"model_type": "llama", "eos_token_id": tokenizer.eos_token_id}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def saved(chat, source):
    """A folder like a checkpoint's."""
    copy_side_files(source, target := source.with_name("saved"))
    chat.write_files(target)
    return target


def stop_tokens(folder):
    """Those that transformers' `generate` stops at."""
    ids = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    return transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(ids)


def test_the_token_that_ends_a_turn_joins_the_stop_tokens_and_other_settings_stay(base):
    chat = load_chat_format(base)
    assert stop_tokens(saved(chat, base)) == ["<eos>", "<|im_end|>"]
    settings = {"eos_token_id": chat.tokenizer.eos_token_id, "do_sample": True, "top_k": 7}
    (base / "generation_config.json").write_text(json.dumps(settings))
    target = saved(load_chat_format(base), base)
    assert stop_tokens(target) == ["<eos>", "<|im_end|>"]
    assert transformers.GenerationConfig.from_pretrained(target).top_k == 7


def test_named_templates_are_kept_unless_a_custom_one_replaces_them_all(base):
    named = {"default": real.TEMPLATES["qwen2"], "tool_use": real.TEMPLATES["qwen2_5"]}
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = named
    tokenizer.save_pretrained(base)
    for custom, wanted in (None, named), (real.TEMPLATES["qwen3"],) * 2:
        target = saved(load_chat_format(base, custom_template=custom), base)
        assert transformers.AutoTokenizer.from_pretrained(target).chat_template == wanted
        assert load_chat_format(target).tokenizer.chat_template == wanted


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.json"])
def test_a_template_in_an_older_place_is_read_and_does_not_outlive_a_custom_one(name, base):
    (base / "chat_template.jinja").unlink()
    older = json.loads((base / name).read_text()) if (base / name).exists() else {}
    (base / name).write_text(json.dumps(older | {"chat_template": real.TEMPLATES["qwen2"]}))
    assert load_chat_format(base).tokenizer.chat_template == real.TEMPLATES["qwen2"]
    target = saved(load_chat_format(base, custom_template=real.TEMPLATES["qwen3"]), base)
    assert not any("helpful assistant" in path.read_text() for path in target.glob("*template*"))
    assert "chat_template" not in json.loads((target / "tokenizer_config.json").read_text())


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_what_adapters_were_saved_with_wins_over_the_bases(with_tokenizer, base, tmp_path):
    (adapters := tmp_path / "adapters").mkdir()
    theirs = transformers.AutoTokenizer.from_pretrained(base, pad_token="<bos>")
    theirs.chat_template = real.TEMPLATES["qwen3"]
    theirs.save_pretrained(adapters)
    stop = theirs.convert_tokens_to_ids("</tool_call>")
    transformers.GenerationConfig(eos_token_id=stop).save_pretrained(adapters)
    if not with_tokenizer:
        (adapters / "tokenizer.json").unlink()
    chat = actors_chat_format(
        base, load_config([f"actor_rollout_ref.model.lora_adapter_path={adapters}"])
    )
    shutil.rmtree(adapters)
    tokenizer = transformers.AutoTokenizer.from_pretrained(target := saved(chat, base))
    assert tokenizer.chat_template == real.TEMPLATES["qwen3"] and stop in chat.stop_ids
    assert tokenizer.pad_token == ("<bos>" if with_tokenizer else None)
    assert set(stop_tokens(target)) == {"<eos>", "<|im_end|>", "</tool_call>"}


def test_an_export_stops_at_the_templates_token_even_if_its_checkpoint_does_not_list_it(tmp_path):
    checkpoint = shutil.copytree(ROOT / "tests/format-1", tmp_path / "global_step_1")
    files = checkpoint / "actor/huggingface"
    (files / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<bos>{% endfor %}"
    )
    (files / "generation_config.json").write_text('{"eos_token_id": 0}')
    index = json.loads((checkpoint / "actor/index.json").read_text())
    index["crc32"] |= {f"huggingface/{path.name}": checksum(path) for path in files.iterdir()}
    (checkpoint / "actor/index.json").write_text(json.dumps(index))
    export(checkpoint, tmp_path / "model")
    assert stop_tokens(tmp_path / "model") == ["<eos>", "<bos>"]
