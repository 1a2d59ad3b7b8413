"""Defines `ChatFormat`, which knows how a model's conversations look as tokens."""

from pathlib import Path
from typing import Any


class ChatFormat:
    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self.tokenizer, self._template = tokenizer, template

    def write_files(self, folder: Path) -> None:
        if self._template:
            (folder / "chat_template.jinja").write_text(self._template, "utf-8")
