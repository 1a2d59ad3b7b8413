"""Reads and decodes encoded pictures, as transformers' loader does."""

import hashlib
from io import BytesIO

import PIL.Image

from hybrid3d.errors import InputError, RunError
from hybrid3d.vision.image import FileRange, Image, Options

# Pillow would run Ghostscript on an EPS file, and the rarer decoders are less well tested.
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM"
LIMIT_KEY = "data.max_image_pixels"
MAX_FILE_BYTES = 256 * 2**20


def digest_of(encoded: bytes, options: Options) -> str:
    digest = hashlib.sha256(encoded)
    digest.update(repr(options).encode())
    return digest.hexdigest()[:32]


def encoded_bytes(image: Image) -> bytes:
    """Return the bytes of an image's file, and refuse a file that has changed during the run."""
    if not isinstance(image.content, FileRange):
        return image.content
    path, offset, size = image.content
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            encoded = file.read(size)
    except OSError as error:
        problem = f"{path}: {error.strerror}; every node must see the images"
        raise RunError(problem, on_all_ranks=False) from error
    if digest_of(encoded, image.options) != image.digest:
        raise RunError(f"{path} has changed since the run read it", on_all_ranks=False)
    return encoded


def decode(where: str, encoded: bytes, max_pixels: float = float("inf")) -> PIL.Image.Image:
    """Return a picture upright and in RGB. One over `max_pixels` is refused by its header alone."""
    try:
        picture = PIL.Image.open(BytesIO(encoded), formats=FORMATS)
        if picture.width * picture.height > max_pixels:
            size = f"{picture.width} x {picture.height}"
            raise InputError(f"{where} has {size} pixels, over {LIMIT_KEY}={max_pixels}")
        return _upright_rgb(picture)
    except PIL.UnidentifiedImageError:
        formats = ", ".join(FORMATS)
        raise InputError(f"{where} is none of {formats}; convert any other, such as HEIC") from None
    except PIL.Image.DecompressionBombError as error:
        raise InputError(f"{where} is over {LIMIT_KEY}: {error}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{where} is a broken image: {error}") from error


def _upright_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Drop any alpha as transformers does, unless that would leave nothing to see."""
    # Workers load this file before they keep a user's files from hiding what ImageOps imports.
    from PIL import ImageOps

    rgb = ImageOps.exif_transpose(picture).convert("RGB")
    if (
        picture.has_transparency_data
        and rgb.getcolors(1)
        and not picture.convert("RGBA").getcolors(1)
    ):
        raise ValueError("it is drawn in its alpha alone, which is dropped; give it a background")
    return rgb


def picture_of(image: Image) -> PIL.Image.Image:
    """Return the picture that a handle stands for."""
    return decode(f"image {image.digest}", encoded_bytes(image))


def encode(picture: PIL.Image.Image) -> bytes:
    """Return a picture that is in memory as a file's bytes, which decode to what a model sees."""
    file = BytesIO()
    _upright_rgb(picture).save(file, "PNG", compress_level=1)
    return file.getvalue()
