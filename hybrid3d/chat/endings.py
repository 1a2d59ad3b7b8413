"""Finds the tokens with which a chat template ends the model's turn."""

import re
from collections.abc import Collection, Iterable

from hybrid3d.chat import probes
from hybrid3d.chat.probes import ANSWER, ASSISTANT, CALL, NEXT, TOOL, USER, VALUE
from hybrid3d.chat.template import Template


def any_of(tokens: Iterable[str]) -> str:
    """Return a regular expression that matches each of these texts, and prefers the longest."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


class Endings:
    """Knows what ends a turn, from the model's own stop tokens and from its template.

    A base model's EOS is often not the token that its template ends a turn with, and GLM's
    templates end a turn only with the token of the next role.
    """

    def __init__(self, template: Template, own_stop_ids: Collection[int]) -> None:
        tokenizer = template.tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._ids = {token.content: index for index, token in added if token.content.strip()}
        self._marker = re.compile(any_of(self._ids))
        self._stops = {text for text, index in self._ids.items() if index in own_stop_ids}
        self._eos = tokenizer.eos_token or min(self._stops, default="")

        self._after_answer = template.attempt(USER, ASSISTANT).partition(ANSWER)[2]
        history = template.attempt(USER, ASSISTANT, probes.NEXT_USER, add_generation_prompt=True)
        between = history.partition(ANSWER)[2].partition(NEXT)[0]
        self._next_roles: dict[str, str] = {}  # the text that begins each, if that ends a turn
        self._closers: set[str] = set()  # which end a turn once another follows it
        if self._after_answer.strip():
            self._add_closing_stops(template)
            self._closers = self._stops | set(self._marker.findall(between)[:1])
        else:
            self._add_opening_stops(template, between)

        self.marker_ids = frozenset(self._ids[text] for text in self._stops)
        self.stop_ids = sorted(self.marker_ids.union(own_stop_ids))
        self.pattern = re.compile(any_of(self._stops))

    def _add_closing_stops(self, template: Template) -> None:
        """Add the tokens that end an answer and a turn of calls, unless they already stop it."""
        thinking = template.attempt(USER, probes.THINKING, enable_thinking=True)
        inside = thinking.partition(probes.THOUGHT)[2].partition(ANSWER)[0]
        markers = self._marker.findall(self._after_answer)
        if not self._stops.intersection(markers):
            outside = [
                each for each in markers if each not in inside
            ]  # The others end a part of it.
            self._stops.update(outside[:1])
        calls = [CALL, CALL] if probes.shows_several_calls(template) else [CALL]
        text = template.attempt(USER, probes.calling(*calls), tools=probes.TOOLS)
        before, shown, after = text.rpartition(probes.QUESTION)[2].rpartition(VALUE)
        markers = self._marker.findall(after) if shown else []
        if markers and not self._stops.intersection(markers) and markers[-1] not in before:
            self._stops.add(markers[-1])

    def _add_opening_stops(self, template: Template, before_user: str) -> None:
        """Add the tokens that begin a user's message and a tool's."""
        turn, last = probes.calling(CALL), VALUE
        if not probes.written_call(template):
            turn, last = ASSISTANT, ANSWER
        closing = template.attempt(USER, turn, tools=probes.TOOLS).partition(last)[2]
        replied = template.attempt(USER, turn, TOOL, tools=probes.TOOLS).partition(last)[2]
        following = {
            "user": before_user.removeprefix(self._after_answer),
            "tool": replied.removeprefix(closing),
        }
        for role, text in following.items():
            if (marker := self._marker.search(text)) and not text[: marker.start()].strip():
                self._next_roles[role] = text[: marker.end()]
                self._stops.add(marker[0])

    def split(self, text: str, next_role: str) -> tuple[str, str, str]:
        """Split what a template wrote for a last turn into its body, its end, and any rest.

        If the template wrote no stop token, the end is that of `next_role`'s message, or the EOS.
        """
        if stop := self.pattern.search(text):
            return text[: stop.start()], stop[0], text[stop.end() :]
        if opening := self._next_roles.get(next_role) or self._next_roles.get("user"):
            return text, opening, ""
        return text.removesuffix(self._after_answer), self._eos, ""

    def replaces(self, sampled_id: int, written_id: int) -> bool:
        """Tell whether a turn's last token stands for the one that the template writes next."""
        if sampled_id not in self.stop_ids:
            return False
        return sampled_id == written_id or written_id in map(self._ids.get, self._closers)
