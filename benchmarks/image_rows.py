"""Measures the time and the peak memory of reading rows that hold photos. It needs no GPU.

python -m benchmarks.image_rows HuggingFaceTB/SmolVLM-256M-Instruct --rows 100 1000
"""

import argparse
import base64
import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from io import BytesIO
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq

from hybrid3d.chat.files import actors_chat_format
from hybrid3d.config import load_config
from hybrid3d.data.images import RowImages
from hybrid3d.data.prompts import load_prompts
from hybrid3d.job.roles import read_model, read_role
from hybrid3d.job.vision import actors_processor
from hybrid3d.vision.pack import ImagePack

PROMPT = "<image>What is this?"


def photos(count: int, width: int) -> Iterator[bytes]:
    """Yield JPEG files, which differ in the bytes after their ends."""
    height = width * 3 // 4
    noise = np.random.default_rng(0).integers(0, 256, (height // 6, width // 6, 3), np.uint8)
    PIL.Image.fromarray(noise).resize((width, height)).save(file := BytesIO(), "JPEG", quality=80)
    return (file.getvalue() + str(number).encode() for number in range(count))


def write(path: Path, count: int, width: int, row_group: int | None) -> None:
    if path.suffix == ".parquet":
        rows = [{"prompt": PROMPT, "images": [{"bytes": each}]} for each in photos(count, width)]
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=row_group)
        return
    with path.open("w") as file:
        for each in photos(count, width):
            uri = f"data:image/jpeg;base64,{base64.b64encode(each).decode()}"
            print(json.dumps({"prompt": PROMPT, "images": [uri]}), file=file)


def peak_mib() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def read(model_path: str, path: Path) -> None:
    settings = [f"path={model_path}", "load_vision_tower=true"]
    overrides = [f"actor_rollout_ref.model.{each}" for each in settings]
    config = load_config([*overrides, "data.max_prompt_length=8192"])
    folder, model = read_role(config, "actor", read_model)
    chat = actors_chat_format(folder, config, actors_processor(config, folder, model))
    before, started = peak_mib(), time.monotonic()
    with closing(ImagePack(path.parent)) as pack:
        images = RowImages.of(config, chat.processor, pack)
        common = [str(path)], -1, config.data, chat, model.vocab_size
        rows = load_prompts(*common, keeps_columns=True, images=images)
    seconds = time.monotonic() - started
    print(
        f"{len(rows)} rows, {path.stat().st_size // 2**20} MiB: {seconds:.1f} s, "
        f"peak RSS {peak_mib()} MiB ({before} before the rows)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--width", type=int, default=2048, help="of each photo, in pixels")
    parser.add_argument("--format", choices=["parquet", "jsonl"], default="parquet")
    parser.add_argument("--row-group", type=int, help="rows in each of parquet's row groups")
    options = parser.parse_args()
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"rows.{options.format}")
            write(path, count, options.width, options.row_group)
            process = multiprocessing.get_context("spawn").Process(
                target=read, args=(options.model, path)
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main()
