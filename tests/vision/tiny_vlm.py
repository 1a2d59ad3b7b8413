"""Tiny vision-language models with their families' real templates and processors, and pictures."""

import json
import random
import string

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers

from tests import tiny
from tests.chat.real import TEMPLATES

FAMILIES = "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3", "idefics3"
TEMPLATE_OF = {
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen3_5": "qwen3_5_nothink",
    "gemma3": "gemma3",
    "idefics3": "smolvlm",
    "smolvlm": "smolvlm_v2",
}
# The first ends a turn, and the second is the image token.
QWEN_TOKENS = ["<|im_end|>", "<|image_pad|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_TOKENS += ["<|video_pad|>", "<think>", "</think>"]
GEMMA_TOKENS = ["<end_of_turn>", "<image_soft_token>", "<start_of_turn>", "<bos>"]
GEMMA_TOKENS += ["<start_of_image>", "<end_of_image>"]
SMOL_TOKENS = ["<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
SMOL_TOKENS += ["<|im_start|>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))]
IMAGE_TOKEN = 20  # The others have the ids before it, from 0 on.
VOCABULARY = 121
TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 2}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 2}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
ROPE = {"rope_type": "default", "rope_theta": 100.0}


def special_tokens(family):
    return {"gemma3": GEMMA_TOKENS, "idefics3": SMOL_TOKENS, "smolvlm": SMOL_TOKENS}.get(
        family, QWEN_TOKENS
    )


def make_tokenizer(family):
    """A token for each character, and the family's special ones."""
    stop, image, *others = special_tokens(family)
    unused = [f"<unused{n}>" for n in range(IMAGE_TOKEN - 1 - len(others))]
    characters = [*(string.ascii_letters + string.digits + string.punctuation), "Ġ", "Ċ"]
    words = [stop, *unused, *others, image, *characters]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special_tokens(family))
    named = {"eos_token": stop, "pad_token": stop}
    if family == "gemma3":
        extra = {"image_token": image, "boi_token": others[2], "eoi_token": others[3]}
        named |= {"bos_token": "<bos>", "extra_special_tokens": extra}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def make_processor(family):
    """Qwen's gives 2 to 12 tokens for a picture, Gemma's 4, and SmolVLM's 4 for each tile."""
    common = {"tokenizer": make_tokenizer(family), "chat_template": TEMPLATES[TEMPLATE_OF[family]]}
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 8, "width": 8})
        return transformers.Gemma3Processor(images, image_seq_length=4, **common)
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
        images = transformers.Idefics3ImageProcessor(**sizes)
        return transformers.Idefics3Processor(images, image_seq_len=4, **common)
    if family == "smolvlm":  # As in the larger models, the patches leave a tile's edge over.
        sizes = {"size": {"longest_edge": 18}, "max_image_size": {"longest_edge": 9}}
        images = transformers.SmolVLMImageProcessor(**sizes)
        videos = transformers.SmolVLMVideoProcessor()
        return transformers.SmolVLMProcessor(
            images, video_processor=videos, image_seq_len=4, **common
        )
    size = {"shortest_edge": 32, "longest_edge": 200}
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=2)
    if family == "qwen2_5_vl":
        videos = transformers.Qwen2VLVideoProcessor()
        return transformers.Qwen2_5_VLProcessor(images, video_processor=videos, **common)
    videos = transformers.Qwen3VLVideoProcessor()
    return transformers.Qwen3VLProcessor(images, video_processor=videos, **common)


def make_config(family, **changes):
    text_family = {
        "qwen2_5_vl": "qwen2",
        "qwen3_vl": "qwen3",
        "qwen3_vl_moe": "qwen3_moe",
        "idefics3": "llama",
        "smolvlm": "llama",
    }.get(family, f"{family}_text")
    shape = {"vocab_size": VOCABULARY, "max_position_embeddings": 1024}
    if family.startswith("qwen3_vl"):  # Its first two layers take DeepStack's features.
        shape["num_hidden_layers"] = 4
    if family == "qwen3_vl_moe":
        shape["moe_intermediate_size"] = 24
    text = tiny.config_of(text_family, **shape | changes)
    own = {"image_token_id": IMAGE_TOKEN, "tie_word_embeddings": text["tie_word_embeddings"]}
    vision = QWEN_TOWER | {"out_hidden_size": text["hidden_size"]}
    frequencies = text.get("head_dim", text["hidden_size"] // 8) // (
        8 if family == "qwen3_5" else 2
    )
    third = frequencies // 3
    section = [frequencies - 2 * third, third, third]
    if family == "qwen2_5_vl":
        text["rope_parameters"] = ROPE | {"mrope_section": section}
        vision |= {"window_size": 8, "fullatt_block_indexes": [1]}
    elif family.startswith("qwen"):
        text["rope_parameters"] = ROPE | {"mrope_section": section, "mrope_interleaved": True}
        vision["num_position_embeddings"] = 9
    if family.startswith("qwen3_vl"):
        vision["deepstack_visual_indexes"] = [0, 1]
    if family == "gemma3":
        vision = SIGLIP | {"vision_use_head": False}
        own |= {"mm_tokens_per_image": 4, "image_token_index": own.pop("image_token_id")}
    if family in ("idefics3", "smolvlm"):
        vision = SIGLIP | {"image_size": 8 if family == "idefics3" else 9}
        text["model_type"] = "llama"
        own |= {"scale_factor": 2, "pad_token_id": None}
    return transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **own)


def gpu_shape(family):
    return tiny.GPU_SHAPE | {"num_hidden_layers": 3 if family == "gemma3" else 4}


def write_model(folder, family, seed=0, **changes):
    if family == "qwen3_5":  # A quarter of each head has RoPE, and all three axes must get some.
        changes = {"head_dim": 32} | changes
    model = transformers.AutoModelForImageTextToText.from_config(make_config(family, **changes))
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        std = weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.2
        mean = float(("norm" in name or "ln_q" in name) and bool(weight.any()))
        weight.data.normal_(-2 if name.endswith("A_log") else mean, std, generator=generator)
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.STOP_IDS}))
    make_processor(family).save_pretrained(folder)
    return folder


def picture(seed, width=12, height=8):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return PIL.Image.fromarray(pixels)


def write_rows(folder, steps):
    """Each step's four rows, in verl's form: one text with two pictures, two pictures, and none.

    A row's ground truth is its index. Every step's first row has the same picture, so that any
    output of an earlier tower would show.
    """
    rng = random.Random(0)
    rows = []
    for step in range(steps):
        question = "".join(rng.choices(string.ascii_letters, k=5 + step))
        for text, sizes in [
            (f"<image>{question}", [(12, 8)]),
            (f"<image>{question}", [(12, 8)]),
            (f"a<image>b<image>{question}", [(8, 20), (16, 12)]),
            (question, []),
        ]:
            paths = [folder / f"{len(rows)}-{number}.png" for number in range(len(sizes))]
            for path, size in zip(paths, sizes, strict=True):
                seed = rng.getrandbits(32)
                picture(seed if len(rows) % 4 else 0, *size).save(path)
            rows.append(tiny.row(text, str(len(rows)), images=list(map(str, paths))))
    return tiny.write_rows(folder / "pictures.jsonl", rows)


def overrides(model, out, steps=2, **changes):
    """The settings of a small GRPO run on `write_rows`, as `tiny.overrides` takes them."""
    settings = {"data__shuffle": False, "data__max_prompt_length": 160, "steps": steps} | changes
    return tiny.overrides(model, write_rows(out, steps), out, **settings)
