"""Runs a model's own image processor, which says what pixels and what text a picture becomes."""

import json
import re
from collections.abc import Sequence
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from hybrid3d.errors import InputError
from hybrid3d.models.vision import Encoder
from hybrid3d.vision.decoding import decode, digest_of, picture_of
from hybrid3d.vision.image import FileRange, Image, Images, ImageTokens, Options, PlacedImage
from hybrid3d.vision.options import KEY, checked_options
from hybrid3d.vision.resizing import resized


class ProcessorSettings(NamedTuple):
    """Says how a job's pictures are prepared. All of its models see them alike."""

    folder: Path
    token_id: int  # of the image token
    encoder: Encoder
    options: str  # the processor's keywords, as JSON
    max_pixels: int
    trust_remote_code: bool = False
    allow_urls: bool = False


class ImageProcessor:
    """Makes handles of pictures, and their tokens and pixels. Any thread may call it."""

    def __init__(self, settings: ProcessorSettings) -> None:
        from transformers import AutoProcessor

        self.settings = settings
        try:
            self._processor = AutoProcessor.from_pretrained(
                settings.folder, trust_remote_code=settings.trust_remote_code
            )
            self._image_processor = self._processor.image_processor
        except Exception as error:  # many kinds, from transformers
            raise InputError(f"{settings.folder}: cannot load its processor: {error}") from error
        self.marker: str = self._processor.image_token  # what a chat template writes for an image
        self.chat_template: str | dict[str, str] | None = self._processor.chat_template
        self._token = self._processor.tokenizer.convert_ids_to_tokens(settings.token_id)
        self.options = checked_options(json.loads(settings.options), self._image_processor)
        # These win over the image processor's own files. Only the tokenizer's can change them.
        in_code = getattr(self._processor, "images_kwargs", {})
        in_files = self._processor.tokenizer.init_kwargs
        self._defaults = {name: in_files.get(name, value) for name, value in in_code.items()}
        self.changed_defaults = {name: x for name, x in self.options.items() if name in in_code}
        self._tokens_by_size: dict[tuple[tuple[int, int], Options], ImageTokens] = {}
        self._same_tokens: dict[ImageTokens, ImageTokens] = {}  # Many sizes share one long text.
        if self.options:
            self._try_options()

    def _try_options(self) -> None:
        try:
            self._tokens(self._process(PIL.Image.new("RGB", (224, 224)), ()))
        except Exception as error:  # many kinds, from transformers
            raise InputError(f"{KEY}: the model's processor refuses it: {error}") from error

    def image(
        self, where: str, encoded: bytes, stored: FileRange | None = None, options: Options = ()
    ) -> Image:
        """Check an encoded picture and return its handle, which keeps the bytes unless `stored`."""
        picture = decode(where, encoded, self.settings.max_pixels)
        key = picture.size, options
        if key not in self._tokens_by_size:
            try:
                tokens = self._tokens(self._process(picture, options))
            except (ValueError, TypeError, RuntimeError) as error:
                raise InputError(f"{where}: the model's processor refuses it: {error}") from error
            self._tokens_by_size[key] = self._same_tokens.setdefault(tokens, tokens)
        digest = digest_of(encoded, options)
        return Image(digest, stored or encoded, self._tokens_by_size[key], options)

    @property
    def token(self) -> str:
        """The text of the image token."""
        return self._token

    @property
    def of_transformers(self) -> Any:
        """The processor itself, which verl's agent loops are given."""
        return self._processor

    def pixels(self, image: Image) -> dict[str, Any]:
        """Decode an image, and return what the processor makes of it."""
        return dict(self._process(picture_of(image), image.options))

    def _process(self, picture: PIL.Image.Image, options: Options) -> Any:
        merge = getattr(self._image_processor, "merge_size", None)
        picture = resized(
            picture, options, merge * self._image_processor.patch_size if merge else 1
        )
        keywords = self._defaults | self.options | {"return_tensors": "pt"}
        return self._image_processor([[picture]], **keywords)

    def _tokens(self, processed: Any) -> ImageTokens:
        text = self._processor.replace_image_token(processed, 0)
        runs = re.findall(f"(?:{re.escape(self._token)})+", text)
        if not runs:
            raise ValueError(
                f"it writes no {self._token}, which config.json has as the image token"
            )
        grid = 1, runs[0].count(self._token)
        if "image_grid_thw" in processed:
            merge = self._image_processor.merge_size
            _, rows, columns = processed["image_grid_thw"][0].tolist()
            grid = rows // merge, columns // merge
        tokens = ImageTokens(text, len(runs), grid)
        encoder = self.settings.encoder
        needed = tokens.total * encoder.patches_per_token
        if (found := _count_patches(processed["pixel_values"].shape, encoder.patch_size)) != needed:
            raise ValueError(
                f"it gives {found} patches for {tokens.total} tokens, and the tower needs {needed}"
            )
        return tokens

    def expand(self, text: str, images: Sequence[Image]) -> str:
        """Replace each marker in a rendered conversation with its image's tokens."""
        first, *rest = text.split(self.marker)
        if len(rest) != len(images):
            cause = "a message spells that out"
            if len(rest) < len(images):
                cause = "it leaves an image out, as many do in a system's or a tool's message"
            raise ValueError(
                f"its text has {len(rest)} of {self.marker} for {len(images)} images, so {cause}"
            )
        following = (each.tokens.text + after for each, after in zip(images, rest, strict=True))
        return first + "".join(following)

    def place(self, where: str, ids: Sequence[int] | np.ndarray, images: Sequence[Image]) -> Images:
        """Find the images' tokens in the ids of a text, which must have no token that was sampled.

        A text without images keeps any image token as an ordinary one.
        """
        if not images:
            return ()
        found = np.flatnonzero(np.asarray(ids) == self.settings.token_id)
        ends = np.cumsum([each.tokens.total for each in images])
        if len(found) != ends[-1]:
            raise InputError(
                f"{where}: its text has {len(found)} of {self._token}, and its images need "
                f"{ends[-1]}; an image cannot be cut, and no message may spell out that token"
            )
        placed = []
        for image, places in zip(images, np.split(found, ends[:-1]), strict=True):
            placed.append(PlacedImage(image, tuple(places[:: image.tokens.run_length].tolist())))
            if places[0] == 0 or not np.array_equal(placed[-1].places, places):
                raise InputError(f"{where}: an image's tokens are not as the processor writes them")
        return tuple(placed)


def _count_patches(shape: Sequence[int], patch_size: int) -> int:
    """Count the patches in Qwen's rows of pixels, or in tiles, whose edges may be left over."""
    if len(shape) == 2:
        return shape[0]
    *tiles, _, height, width = shape
    return prod(tiles) * (height // patch_size) * (width // patch_size)


image_processor = cache(ImageProcessor)  # A process loads each one once.
