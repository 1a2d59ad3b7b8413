"""Time `hybrid3d report` on a made-up run, and its page in Chromium: python -m benchmarks.report"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from statistics import median

import numpy as np
import torch
from playwright.sync_api import sync_playwright

from hybrid3d.batch.trajectory import Reward, Trajectory
from hybrid3d.commands.report.charts import COST_CURVES, CURVES, MEMORY
from hybrid3d.config import load_config
from hybrid3d.config.dump import dump_config
from hybrid3d.data.prompts import Prompt
from hybrid3d.monitor.episodes import EVENTS
from hybrid3d.monitor.kept_samples import SampleKeeper
from hybrid3d.parallel_state.world import World

GROUP, TOKENS, SOURCES = 8, 200, 15
# Gives the milliseconds from the start of loading until a frame has been drawn with every chart.
OPENED = """async () => {
    while (!document.body.dataset.drawn) await new Promise((resolve) => setTimeout(resolve, 10));
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now();
}"""


def write_metrics(folder: Path, steps: int, rng: random.Random) -> None:
    patterns = [name for each in (CURVES | COST_CURVES).values() for name in each]
    names = [name for name in patterns if "*" not in name and not name.startswith(("train", "val"))]
    names += [*MEMORY, *(f"agent/{name}" for name in EVENTS)]
    names += [f"other/{index}" for index in range(100)]
    held_out = [f"val-core/source {index}/acc/mean@1" for index in range(SOURCES)]
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            logged = names + held_out if step % 10 == 0 else names
            file.write(json.dumps({"step": step} | {name: rng.random() for name in logged}) + "\n")


def write_dumps(folder: Path, steps: int, samples: int, rng: random.Random) -> None:
    """Write one dump with the fields of a real one, and link every step's name to it."""
    with (folder / "dump").open("w") as file:
        for index in range(samples):
            line = {
                "score": rng.random(),
                "input": "a question " * 30,
                "output": "word " * TOKENS,
                "uid": str(index // GROUP),
                "data_source": f"source {index // GROUP % 3}",
                "prompt_ids": rng.choices(range(10**5), k=60),
                "response_ids": rng.choices(range(10**5), k=TOKENS),
                "response_mask": [1] * TOKENS,
                "rollout_log_probs": [-rng.random() for _ in range(TOKENS)],
                "versions": [0] * TOKENS,
            }
            file.write(json.dumps(line) + "\n")
    (folder / "samples").mkdir()
    for step in range(1, steps + 1):
        (folder / f"samples/{step}.jsonl").hardlink_to(folder / "dump")


def write_run(folder: Path, steps: int, samples: int) -> None:
    rng = random.Random(0)
    config = load_config([f"trainer.rollout_data_dir={folder}/samples"])
    (folder / "config.yaml").write_text(dump_config(config))
    write_metrics(folder, steps, rng)
    write_dumps(folder, steps, samples, rng)


def time_making(folder: Path) -> dict[str, float]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "hybrid3d", "report", str(folder)]
    subprocess.run(command, check=True, stdout=sys.stderr)
    times = os.times()
    return {
        "made_s": time.perf_counter() - start,
        "made_cpu_s": times.children_user + times.children_system,
        "megabytes": (folder / "report.html").stat().st_size / 1e6,
    }


def time_opening(file: Path, screenshot: Path | None) -> dict[str, float]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable")
        page.goto(file.as_uri())
        figures = {
            "opened_s": page.evaluate("performance.now()") / 1e3,
            "all_charts_s": page.evaluate(OPENED) / 1e3,
            "steps_shown": page.locator("#step option").count() - 1,
        }
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        figures["all_charts_cpu_s"] = next(
            m["value"] for m in metrics if m["name"] == "ProcessTime"
        )
        if screenshot:
            page.screenshot(path=screenshot, full_page=True)
    return figures


def time_keeping(folder: Path, responses: int = 5000, steps: int = 50) -> dict[str, float]:
    """Time what a step spends on keeping its samples, on one rank and without a tokenizer."""
    rng = random.Random(0)
    trajectories = []
    for index in range(responses):
        group = index // GROUP
        prompt = Prompt("a row", [], f"source {group % 3}", "7", {}, np.arange(60))
        reward = Reward(rng.random())
        trajectories.append(Trajectory(prompt, group, reward=reward, text="word " * TOKENS))
    world = World(0, 1, 1, torch.device("cpu"), 1, timedelta(0), None)
    keeper = SampleKeeper(folder, "training", str, world)
    seconds = []
    for step in range(steps):
        start = time.perf_counter()
        keeper.keep(step, trajectories)
        seconds.append(time.perf_counter() - start)
    return {"keeping_ms": 1e3 * median(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=1000, help="in each step")
    parser.add_argument("--screenshot", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_run(folder, options.steps, options.samples)
        figures = time_making(folder)
        figures |= time_opening(folder / "report.html", options.screenshot)
        figures |= time_keeping(folder)
    print(json.dumps({key: round(value, 2) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
