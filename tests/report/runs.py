"""Writes the folders of made-up runs."""

from hybrid3d.config import load_config
from hybrid3d.config.dump import dump_config_with_literals
from tests import tiny

MARKUP = '</script><b>x</b><img src=x onerror="document.title=1"><!-- é \ud800 ${x} %{y} &amp;'


def write_metrics(folder, rows, *settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(dump_config_with_literals(load_config(settings)))
    tiny.write_rows(folder / "metrics.jsonl", rows)
    return folder


def write_run(folder, steps=3, groups=4, settings=()):
    """A run that was started in the parent of its folder, and is still writing.

    Response i of group g has the score g + i / 4, and 20 - 3 * g - i tokens.
    """
    metrics = {"critic/score/mean": 0.5, "timing_s/gen": 2, f"val-core/{MARKUP}/acc/mean@1": 1}
    places = "trainer.default_local_dir=old", "trainer.rollout_data_dir=old/samples"
    write_metrics(folder, [{"step": i + 1, **metrics} for i in range(steps)], *places, *settings)
    (folder / "samples").mkdir()
    turns = [{"role": role, "content": MARKUP} for role in ("assistant", "environment")]
    for step in range(1, steps + 1):
        lines = [
            {
                "uid": f"{step}-{g}",
                "data_source": MARKUP if g else "b",
                "input": f"{MARKUP} question {g}",
                "score": g + i / 4,
                "turns": turns,
                "segment": 0,
                "response_ids": [0] * (20 - 3 * g - i),
            }
            for g in range(groups)
            for i in range(3)
        ]
        tiny.write_rows(folder / f"samples/{step}.jsonl", lines)
    for name in "metrics.jsonl", f"samples/{steps}.jsonl":
        with (folder / name).open("a") as file:
            file.write('{"step": 99, "uid"')
    return folder
