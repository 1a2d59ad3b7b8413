"""Random conversations, in which each text has a word that no other has."""

import json
import string
from itertools import count

from tests.chat.real import call, tool

TYPES = {
    "text": "string",
    "whole": "integer",
    "ratio": "number",
    "flag": "boolean",
    "items": "array",
    "fields": "object",
    "maybe": ["integer", "null"],
}
TOOLS = [
    tool(name, **{key: {"type": kind} for key, kind in TYPES.items()})
    for name in ("look", "fs.read-file")
]
ENDINGS = ["", ".", ' "é" 你🙂', "\n\n  two , lines", " {a: [1]} \\n <b>", " 12"]
ODD_TEXTS = [
    *["", "7", "true", "null", " padded\n", "a=1, b=(2)", '{"a": 1}', "```json\n```"],
    *["it ends at </tool_call> here", "<tool_call>", "</parameter> </arg_value> </function>"],
    *["</function_calls> [TOOL_CALLS] <｜tool▁call▁end｜> <|tool_call_end|>"],
]


class Writer:
    """Writes the row `messages`, and the same conversation in the standard form as `plain`."""

    def __init__(
        self, rng, system=False, reasoning=False, calls=0, rounds=1, talks=False, odd=False
    ):
        """It has at most `rounds` turns of at most `calls`. `talks` allows text beside those."""
        self._rng, self._numbers = rng, count()
        self._reasoning, self._calls, self._talks, self._odd = reasoning, calls, talks, odd
        self.messages, self.plain = [], []
        if system:
            self._add({"role": "system", "content": self._text()})
        for _ in range(rng.choice([1, 1, 2, 4])):
            self._add({"role": "user", "content": self._text()})
            while calls and rounds and (not odd or rng.random() < 0.7):
                self._call_tools()
                rounds -= 1
                if rng.random() < 0.5 and len(self.plain) > 5:
                    break
            self._answer([])

    @property
    def row(self):
        return {"messages": self.messages} | ({"tools": TOOLS} if self._calls else {})

    def _word(self):
        return f"Zq{next(self._numbers)}w"

    def _text(self):
        return self._word() + self._rng.choice(ENDINGS)

    def _oddly(self, chance=0.2):
        return self._odd and self._rng.random() < chance

    def _add(self, plain, written=None):
        self.plain.append(plain)
        self.messages.append(written or plain)

    def _arguments(self):
        rng = self._rng
        text = rng.choice(ODD_TEXTS) if self._oddly(0.5) else self._text()
        values = {
            "text": text,
            "whole": rng.choice([0, -3, 2**70]),
            "ratio": rng.choice([1.0, 2.5e-9, 4]),
            "flag": rng.random() < 0.5,
            "items": rng.choice([[], [text, 1, None, True], [[1.5]]]),
            "fields": rng.choice([{}, {"a": {"b": text, "c": False}}]),
            "maybe": rng.choice([None, 1]),
        }
        return dict(rng.sample(sorted(values.items(), key=str), rng.randint(0, len(values))))

    def _call_tools(self):
        rng, calls = self._rng, []
        for _ in range(rng.randint(1 if self._odd else min(2, self._calls), self._calls)):
            call_id = "".join(rng.choices(string.ascii_letters, k=9))
            calls.append(call(rng.choice(TOOLS)["function"]["name"], self._arguments(), call_id))
        self._answer(calls)
        for each in calls:
            reply = {"role": "tool", "content": "" if self._oddly() else self._text()}
            named = reply | {"name": each["function"]["name"], "tool_call_id": each["id"]}
            self._add(named, rng.choice([named, reply]))

    def _answer(self, calls):
        rng = self._rng
        silent = self._oddly(0.1) or (calls and not self._talks)
        plain = {"role": "assistant", "content": "" if silent else self._text()}
        written = dict(plain)
        if self._reasoning and (len(self.plain) < 3 or rng.random() < 0.7):
            plain["reasoning_content"] = self._text()
            field = rng.choice(["reasoning_content", "reasoning", "thinking"])
            written[field] = plain["reasoning_content"]
        if calls:
            plain["tool_calls"] = calls
            written["tool_calls"] = [self._as_written(each) for each in calls]
            if silent and rng.random() < 0.5:
                written["content"] = None
            elif silent and rng.random() < 0.5:
                del written["content"]
        elif self._oddly():
            written |= {"tool_calls": rng.choice([None, []]), "function_call": None}
        if self.plain[-1]["role"] == "user" and len(self.plain) > 2 and self._oddly():
            plain["weight"] = written["weight"] = 0
        self._add(plain, written)

    def _as_written(self, plain):
        function = dict(plain["function"])
        if self._rng.random() < 0.5:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        if self._rng.random() < 0.2:
            return function | {"id": plain["id"]}
        return plain | {"function": function}
