"""Numbered pictures. A text that shows one names it, so that a test can draw it again."""

import base64
import io

import numpy as np
import PIL.Image

SIZES = (12, 8), (8, 20), (16, 12)  # Numbers that differ by 3 give equal ids.


def screen(number):
    width, height = SIZES[number % 3]
    pixels = np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8)
    return PIL.Image.fromarray(pixels)


def name(number):
    return f"#{number:04}#"


def png(number):
    file = io.BytesIO()
    screen(number).save(file, "PNG")
    return file.getvalue()


def as_base64(number):
    return base64.b64encode(png(number)).decode()


def uri(number):
    return f"data:image/png;base64,{as_base64(number)}"
