"""Applies a tokenizer's chat template."""

from dataclasses import dataclass, field
from typing import Any

from hybrid3d.chat.messages import Message, images_in
from hybrid3d.chat.spelling import Spelling
from hybrid3d.errors import InputError
from hybrid3d.vision.processor import ImageProcessor


@dataclass(frozen=True)
class Template:
    """A tokenizer's chat template, with the job's options for it and the spelling that it takes."""

    tokenizer: Any
    options: dict[str, Any] = field(default_factory=dict)
    spelling: Spelling = field(default_factory=Spelling)
    processor: ImageProcessor | None = None  # if the job can have images

    @property
    def source(self) -> str:
        """Its Jinja text. A tokenizer may have several templates, by name."""
        template = self.tokenizer.chat_template
        return "\n".join(template.values()) if isinstance(template, dict) else template

    def apply(self, where: str, messages: list[Message], /, **options: Any) -> str:
        """Return the text of linked messages, with their images' tokens. Errors name `where`."""
        options = self.options | options | {"tokenize": False}
        try:
            options["tools"] = self.spelling.write_tools(options.get("tools")) or None
            text = self._render(self.spelling.write(messages), options)
            if images := images_in(messages):
                assert self.processor, "only a processor makes images"
                text = self.processor.expand(text, images)
            text.encode()  # JSON can hold half a surrogate pair, and the tokenizer cannot
        except Exception as error:  # a template can raise anything
            raise InputError(f"{where}: the chat template failed: {error!s:.500}") from error
        return text

    def _render(self, messages: list[Message], options: dict[str, Any]) -> str:
        if self.spelling.no_content is not None:
            return self.tokenizer.apply_chat_template(messages, **options)
        # `apply_chat_template` drops a content of None, without which DeepSeek's shows no calls.
        from transformers.utils.chat_template_utils import render_jinja_template

        source = self.tokenizer.get_chat_template(options.get("chat_template"), options["tools"])
        defaults = self.tokenizer.special_tokens_map | {"add_generation_prompt": False}
        variables = defaults | options | {"chat_template": source}
        (text,), _ = render_jinja_template([messages], **variables)
        return text

    def attempt(self, *messages: Message, **options: Any) -> str:
        """Return the text of standard messages, which is empty if the template refuses them."""
        try:
            return self.apply("", self.spelling.link(list(messages)), **options)
        except InputError:
            return ""
