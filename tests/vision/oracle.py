"""The oracle for images: transformers' own processor and multimodal model, a sequence at a time."""

import re
from pathlib import Path

import torch
import transformers
from transformers.image_utils import load_image

from tests import oracle, tiny
from tests.vision.tiny_vlm import IMAGE_TOKEN

PLACE = 10_000  # transformers finds images by their id, which a sampled token must not have.


def load(folder):
    """Load a model for `log_probs_and_entropy`."""
    model = oracle.load(folder)
    model.sees_images = True
    model.config.image_token_id = model.model.image_token_id = PLACE
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: inputs[0].where(inputs[0] < PLACE, IMAGE_TOKEN)
    )
    return model


def messages_of(row, key="prompt"):
    """A row's messages, with a part for each `<image>`, as verl makes them."""
    if not row.get("images"):
        return row[key]
    pictures = map(load_image, row["images"])

    def parts(text):
        return [
            {"type": "image", "image": next(pictures)}
            if piece == "<image>"
            else {"type": "text", "text": piece}
            for piece in re.split("(<image>)", text)
            if piece
        ]

    return [message | {"content": parts(message["content"])} for message in row[key]]


def processed(folder, messages, **options):
    """The ids and the pixels of a conversation."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    as_parts = [
        m
        if isinstance(m["content"], list)
        else m | {"content": [{"type": "text", "text": m["content"]}]}
        for m in messages
    ]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True} | options
    inputs = processor.apply_chat_template(as_parts, return_tensors="pt", **options)
    pixels = {name: x for name, x in inputs.items() if name.startswith(("pixel", "image"))}
    return inputs["input_ids"][0].tolist(), pixels


def inputs_of(model, prompt, response, pixels, mask=None):
    """The model's keywords. Image tokens stand for images unless they were sampled."""
    ids = torch.tensor([[*prompt, *response]])
    sampled = [False] * len(prompt) + list(map(bool, mask or [True] * len(response)))
    is_image = (ids == IMAGE_TOKEN) & ~torch.tensor(sampled) & bool(pixels)
    inputs = {"input_ids": ids.masked_fill(is_image, PLACE), "use_cache": False, **pixels}
    kind = model.config.model_type
    if kind not in ("idefics3", "smolvlm"):
        inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = is_image.long()
    return inputs


def log_probs_and_entropy(model, prompt, response, pixels, temperature=1.0, mask=None):
    """For every token of the response. `mask` says which were sampled, if not all."""
    logits = model(**inputs_of(model, prompt, response, pixels, mask)).logits
    everything = (logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(-1)
    chosen = everything.gather(1, torch.tensor(response)[:, None])[:, 0]
    return chosen, -(everything.exp() * everything).sum(-1)


class Run(oracle.Run):
    """Samples also have `pixels`, which `with_pixels` adds to those of `tiny_vlm.write_rows`."""

    def __init__(self, config, actor=None):
        actor = actor or load(config.model.path)
        for name, parameter in actor.named_parameters():
            if config.actor.freeze_vision_tower and oracle.TOWER.search(name):
                parameter.requires_grad_(False)
        super().__init__(config, actor, Critic)
        self.reference = load(config.model.path)

    def with_pixels(self, samples):
        rows = tiny.read_lines(Path(self.config.data.train_files[0]))
        found = {}
        for sample in samples:
            if (row := int(sample["gts"])) not in found:
                found[row] = processed(self.config.model.path, messages_of(rows[row]))
            ids, sample["pixels"] = found[row]
            assert sample["prompt_ids"] == ids
        return samples

    def forward(self, model, sample):
        if "segments" in sample:
            return super().forward(model, sample)
        mask = list(sample["mask"]) if "mask" in sample else None
        inputs = sample["prompt_ids"], sample["response_ids"], sample["pixels"]
        replay = self.config.actor.router_replay.mode == "R3"
        with oracle.routing(model, sample.setdefault("experts", {}) if replay else None):
            outputs = log_probs_and_entropy(model, *inputs, self.config.rollout.temperature, mask)
        return [each[sample.get("mask", slice(None))] for each in outputs]

    def values(self, sample):
        critic = self.models["critic"]
        prompt = sample["prompt_ids"]
        inputs = inputs_of(critic.model, prompt, sample["response_ids"], sample["pixels"])
        return critic.score(critic.model(**inputs).last_hidden_state[0, len(prompt) - 1 : -1])[:, 0]


class Critic(torch.nn.Module):
    sees_images = True

    def __init__(self, folder):
        super().__init__()
        self.model = load(folder).model
        self.score = torch.nn.Linear(self.model.config.text_config.hidden_size, 1)
        self.score.weight.data.zero_()
        self.score.bias.data.zero_()
