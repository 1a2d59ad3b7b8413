"""Draws the pictures of a sorting task, and saves them as rows in verl's form.

A robot should pick up every blue part and no orange one. The question does not say so, and it is
the same in every row, so only the picture tells the answer.
"""

import argparse
import random
from io import BytesIO
from pathlib import Path

import pyarrow
import pyarrow.parquet
from PIL import Image, ImageDraw

QUESTION = "<image>Should the robot pick this up? Answer yes or no."
COLOURS = {"yes": (40, 90, 220), "no": (235, 140, 30)}
SIZES = {"train": 32, "test": 40}


def draw(answer: str, rng: random.Random) -> bytes:
    width, height = rng.randint(160, 320), rng.randint(160, 320)
    picture = Image.new("RGB", (width, height), (rng.randint(200, 255),) * 3)
    radius = rng.randint(30, 70)
    circle = rng.randint(radius, width - radius), rng.randint(radius, height - radius), radius
    red, green, blue = (value + rng.randint(-20, 20) for value in COLOURS[answer])
    sides, rotation = rng.choice([3, 4, 5, 6, 40]), rng.randint(0, 90)
    ImageDraw.Draw(picture).regular_polygon(circle, sides, rotation, fill=(red, green, blue))
    file = BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def rows(count: int, shuffled: bool, rng: random.Random) -> list[dict[str, object]]:
    answers = ["yes", "no"] * (count // 2)
    pictures = [draw(answer, rng) for answer in answers]
    if shuffled:
        rng.shuffle(pictures)
    return [
        {
            "prompt": [{"role": "user", "content": QUESTION}],
            "images": [{"bytes": picture, "path": None}],
            "data_source": "parts",
            "reward_model": {"ground_truth": answer},
        }
        for answer, picture in zip(answers, pictures, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shuffled", action="store_true", help="give each row another's picture")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for split, count in SIZES.items():
        table = pyarrow.Table.from_pylist(rows(count, options.shuffled, random.Random(split)))
        pyarrow.parquet.write_table(table, options.folder / f"{split}.parquet")
