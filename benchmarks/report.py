"""Time `hybrid3d report` on a made-up run, and its page in Chromium: python -m benchmarks.report"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from hybrid3d.config import load_config
from hybrid3d.config.dump import dump_config
from hybrid3d.report.charts import CURVES, MEMORY, TIME

GROUP, TOKENS = 8, 200
# Gives the milliseconds from the start of loading until a frame has been drawn with every chart.
OPENED = """async () => {
    await Promise.all([...document.images].map((chart) => chart.decode()));
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now();
}"""


def write_run(folder: Path, steps: int, samples: int) -> None:
    rng = random.Random(0)
    config = load_config([f"trainer.rollout_data_dir={folder}/samples"])
    (folder / "config.yaml").write_text(dump_config(config))
    names = [name for each in CURVES.values() for name in each if name[-1] != "/"]
    names += [*TIME, *MEMORY, *(f"other/{index}" for index in range(100))]
    rows = ({"step": step + 1} | {name: rng.random() for name in names} for step in range(steps))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    lines = (
        {
            "uid": str(index // GROUP),
            "data_source": f"source {index // GROUP % 3}",
            "score": rng.random(),
            "input": "a question " * 30,
            "output": "word " * TOKENS,
            "response_ids": rng.choices(range(10**5), k=TOKENS),
        }
        for index in range(samples)
    )
    dump = "".join(json.dumps(line) + "\n" for line in lines)
    (folder / "samples").mkdir()
    for step in range(steps):
        (folder / f"samples/{step + 1}.jsonl").write_text(dump)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=1000, help="in each step")
    parser.add_argument("--screenshot", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        write_run(Path(name), options.steps, options.samples)
        start, out = time.perf_counter(), Path(name, "report.html")
        subprocess.run(
            [sys.executable, "-m", "hybrid3d", "report", name], check=True, stdout=sys.stderr
        )
        figures = {"made_s": time.perf_counter() - start, "megabytes": out.stat().st_size / 1e6}
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1920, "height": 2160})  # All charts show.
        page.goto(out.as_uri())
        figures["opened_s"] = page.evaluate(OPENED) / 1e3
        if options.screenshot:
            page.screenshot(path=options.screenshot, full_page=True)
    print(json.dumps({key: round(value, 2) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
