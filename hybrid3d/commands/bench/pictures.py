"""Writes the pictures and the processor of the benchmarks that have images."""

from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

PICTURE_SIZE = 700, 560  # Qwen2.5-VL makes a token of 28 x 28 pixels.
IMAGE_TOKENS = 500
SPECIAL_TOKENS = {  # by their keys in config.json
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TOKENS_PER_PICTURE = IMAGE_TOKENS + 2  # with those that start and end it
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}"
    "{% endfor %}"
)


def special_ids(vocab_size: int) -> dict[str, int]:
    """Return the ids of the special tokens, which are the vocabulary's last, for config.json."""
    first = vocab_size - len(SPECIAL_TOKENS)
    return {key: first + index for index, key in enumerate(SPECIAL_TOKENS)}


def write_processor(folder: Path, tokenizer: Any) -> None:
    from transformers import Qwen2_5_VLProcessor, Qwen2VLImageProcessor, Qwen2VLVideoProcessor

    tokenizer.add_special_tokens({"extra_special_tokens": list(SPECIAL_TOKENS.values())})
    tokenizer.chat_template = CHAT_TEMPLATE
    processor = Qwen2_5_VLProcessor(
        Qwen2VLImageProcessor(), tokenizer, Qwen2VLVideoProcessor(), chat_template=CHAT_TEMPLATE
    )
    processor.save_pretrained(folder)


def write_picture(folder: Path, number: int) -> Path:
    """Write a JPEG file of smooth noise, which is about as large as a photo of its size."""
    width, height = PICTURE_SIZE
    noise = np.random.default_rng(number).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    folder.mkdir(exist_ok=True)
    path = folder / f"{number}.jpg"
    PIL.Image.fromarray(noise).resize(PICTURE_SIZE).save(path)
    return path
