"""An agent on OpenAI's SDK and an environment, which both show screenshots."""

import json
import zlib
from itertools import count

import openai
from screens import name, screen, uri

STARTS = count()


def _shown(number):
    picture = {"type": "image_url", "image_url": {"url": uri(number)}}
    return {"role": "user", "content": [picture, {"type": "text", "text": name(number)}]}


async def browsing(row, base_url, api_key):
    """Keeps only its last two screenshots. Its first may replace the row's prompt."""
    messages = row["prompt"]
    unnamed = []
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        if row["own_start"]:  # The group's episodes have equal ids, and two different pictures.
            unnamed = [3 * (next(STARTS) // 2 % 2)]
            picture, _ = _shown(*unnamed)["content"]
            messages = [{"role": "user", "content": [picture]}]
        for turn in range(row["turns"]):
            answer = await client.chat.completions.create(model="", messages=messages, max_tokens=5)
            text = answer.choices[0].message.content
            number = zlib.crc32(text.encode()) % 10000
            messages += [{"role": "assistant", "content": text}, _shown(number)]
            if turn >= 1:
                messages[-5] = {"role": "user", "content": "old"}
    return {"score": number % 7 / 7, "unnamed": json.dumps(unnamed)}


class Viewer:
    def reset(self, form, images=()):
        self.sizes = [each.size for each in images]
        picture = {"type": "image", "image": screen(1)}
        return {
            "picture": screen(1),
            "parts": [picture, {"type": "text", "text": "Go."}],
            "messages": [
                {"role": "assistant", "content": "a"},
                {"role": "user", "content": [picture]},
            ],
            "broken": [{"type": "image", "image": b"no picture"}],
        }[form]

    def scroll(self):
        """Scroll down."""
        return [{"type": "text", "text": "Now:"}, {"type": "image", "image": screen(2)}]

    def get_reward(self, messages):
        contents = (each["content"] for each in messages if isinstance(each["content"], list))
        seen = [part["image"].size for parts in contents for part in parts if "image" in part]
        return {"score": 1.0, "sizes": str(self.sizes), "seen": str(seen)}
