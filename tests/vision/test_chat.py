"""Images in messages, under the families' real templates."""

import json
import shutil

import pytest

from hybrid3d.chat.messages import image_part, text_part
from hybrid3d.errors import InputError
from hybrid3d.vision.sources import read_image
from tests.chat.real import TEMPLATES
from tests.vision import tiny_vlm
from tests.vision.formats import chat_of

CALLS = [{"id": f"call_{n}", "function": {"name": "look", "arguments": {"n": n}}} for n in (0, 1)]


def pictures(chat, count):
    return [read_image("it", tiny_vlm.picture(seed), chat.processor) for seed in range(count)]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "idefics3"])
def test_the_images_of_tools_replies_stand_between_their_texts(family, vlms):
    chat = chat_of(vlms(family))
    images = pictures(chat, 2)
    replies = [
        {"role": "tool", "content": [text_part(f"A{n}"), image_part(each), text_part(f"Z{n}")]}
        for n, each in enumerate(images)
    ]
    asked = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Wait."}]
    (ids,) = chat.encode([chat.prompt("it", asked + replies)])
    placed = chat.place_images("it", ids, asked + replies)
    assert [each.image for each in placed] == images
    for n, each in enumerate(placed):
        assert f"A{n}" in chat.decode(ids[: each.start])
        assert f"Z{n}" in chat.decode(ids[each.end :])


def test_images_follow_their_replies_into_the_order_of_the_calls(vlms):
    chat = chat_of(vlms("qwen3_vl"))
    images = pictures(chat, 2)
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": CALLS}]
    for n in 1, 0:
        messages += [
            {"role": "tool", "tool_call_id": f"call_{n}", "content": [image_part(images[n])]}
        ]
    (ids,) = chat.encode([chat.prompt("it", messages)])
    assert [each.image for each in chat.place_images("it", ids, messages)] == images


@pytest.mark.parametrize(
    ("question", "cause"), [("Why?", "leaves an image out"), ("Why <start_of_image>?", "alters")]
)
def test_a_dropped_image_is_refused_even_if_a_text_spells_one(question, cause, vlms):
    chat = chat_of(vlms("gemma3"))
    system = {"role": "system", "content": [text_part("Be kind."), image_part(*pictures(chat, 1))]}
    with pytest.raises(InputError, match=f"row 3: the chat template .*{cause}"):
        chat.prompt("row 3", [system, {"role": "user", "content": question}])


def test_the_processors_template_wins_over_the_tokenizers_but_not_over_the_users(vlms, tmp_path):
    folder = shutil.copytree(vlms("qwen2_5_vl"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    for name, template in ("chat_template", "qwen2_5_vl"), ("tokenizer_config", "qwen2_5"):
        path = folder / f"{name}.json"
        settings = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(settings | {"chat_template": TEMPLATES[template]}))
    assert chat_of(folder).template.source == TEMPLATES["qwen2_5_vl"]

    chat = chat_of(folder, template=TEMPLATES["qwen2_5"])
    with pytest.raises(InputError, match="row 3: the chat template failed"):
        chat.prompt("row 3", [{"role": "user", "content": [image_part(*pictures(chat, 1))]}])
