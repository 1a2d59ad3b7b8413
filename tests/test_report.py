"""`hybrid3d report`, on runs that are broken on purpose, and in a real browser."""

import json
import shutil
from math import nan
from xml.etree import ElementTree

import matplotlib
import pytest

from hybrid3d.cli import main
from hybrid3d.config import load_config
from hybrid3d.config.dump import dump_config
from hybrid3d.config.keys import ROLLOUT
from hybrid3d.report.charts import costs, curves, draw_charts
from hybrid3d.report.findings import findings
from hybrid3d.report.run import Run
from hybrid3d.report.samples import pick_groups
from tests import ranks, tiny

MARKUP = '</script><img src=x onerror="document.title=1"><!-- é \ud800 ${x}'
REWARD = """
import zlib
def short(solution_str, **_): return -len(solution_str) / 40
def constant(**_): return 1
def noise(solution_str, **_): return zlib.crc32(solution_str.encode()) / 2**32
"""
RUNS = {
    "Nothing looks wrong.": ("short", {"actor__optim__lr": 1e-3}),
    "There is no signal in the groups": ("constant", {"steps": 3}),
    "Responses are cut off": ("noise", {"steps": 3, "data__max_response_length": 3}),
    "Entropy is collapsing": ("noise", {"actor__optim__lr": 0.3}),
    "Generation has a long tail": ("noise", {"steps": 3, "rollout__ignore_eos": True}),
}


@pytest.mark.ranks
@pytest.mark.parametrize("cause", RUNS)
def test_the_report_names_the_cause(cause, models, job, tmp_path, capsys):
    (tmp_path / "reward.py").write_text(REWARD)
    reward, settings = RUNS[cause]
    common = {"steps": 12, "rollout__n": 8, "data__max_response_length": 40}
    common["custom_reward_function"] = f"{{path:{tmp_path}/reward.py,name:{reward}}}"
    if "tail" in cause:
        rows = [tiny.row("a", max_response_length=[4] * 7 + [4 if i else 100]) for i in range(4)]
        common["data__train_files"] = tiny.write_rows(tmp_path / "tail.jsonl", rows)
        common["data__max_response_length"] = 100
    ranks.run(1, ranks.just_fit, job(models("llama"), **common | settings))
    assert main(["report", str(tmp_path / "run")]) == 0
    first, *others, _ = capsys.readouterr().out.splitlines()
    assert cause in first and (not others or "Entropy" in cause)


def write_run(folder, steps=3, groups=4):
    """A run that was started in the parent of its folder, and is still writing."""
    (folder / "samples").mkdir(parents=True)
    settings = "trainer.default_local_dir=old", "trainer.rollout_data_dir=old/samples"
    (folder / "config.yaml").write_text(dump_config(load_config(settings)))
    metrics = {"critic/score/mean": 0.5, "timing_s/gen": 2, f"val-core/{MARKUP}/acc/mean@1": 1}
    tiny.write_rows(folder / "metrics.jsonl", [{"step": i + 1, **metrics} for i in range(steps)])
    turns = [{"role": role, "content": MARKUP} for role in ("assistant", "environment")]
    for step in range(1, steps + 1):
        lines = [
            {
                "uid": f"{step}-{g}",
                "data_source": MARKUP if g else "b",
                "input": MARKUP,
                "score": g + i / 4,
                "turns": turns,
                "segment": 0,
            }
            for g in range(groups)
            for i in range(3)
        ]
        tiny.write_rows(folder / f"samples/{step}.jsonl", lines)
    for name in "metrics.jsonl", f"samples/{steps}.jsonl":
        with (folder / name).open("a") as file:
            file.write('{"step": 99, "uid"')
    return folder


def test_large_dumps_give_whole_groups_within_the_budget(tmp_path):
    folder = Run.read(write_run(tmp_path / "run", steps=150, groups=100)).dumps("rollout_data_dir")
    groups = pick_groups(folder, "training", 10**6, 150)
    assert {len(group["responses"]) for group in groups} == {3}
    steps = {group["step"] for group in groups}
    assert len(steps) == 100 and {1, 150} <= steps and len(json.dumps(groups)) < 10**6
    assert max(group["responses"][0]["score"] for group in groups) > 80


def test_samples_begin_at_the_latest_step_of_this_run(tmp_path):
    for step in range(1, 121):
        line = {"uid": "a", "output": "x" * 12_000, "turns": 3}  # The reward has returned `turns`.
        tiny.write_rows(tmp_path / f"{step}.jsonl", [line] * 8)
    latest = pick_groups(tmp_path, "training", 10**6, 100)[0]
    assert latest["step"] == 100 and latest["responses"][0]["components"] == {"turns": 3}


def rl_step(score, entropy, grad_norm=1):
    scores = {f"critic/score/{k}": v for k, v in {"mean": score, "min": 0, "max": 1}.items()}
    return scores | {"actor/entropy": entropy, "actor/grad_norm": grad_norm}


@pytest.mark.parametrize(
    ("at", "said"),
    [
        (lambda x: rl_step(0.1 + 0.35 * x, 0.1 + 0.63 * (1 - x) ** 4), ""),
        (lambda x: rl_step(0.1, 0.1 + 0.63 * (1 - x) ** 4), "Entropy is collapsing"),
        (lambda x: rl_step(0.7 - 0.6 * x, 0.5 + 8 * x), "the reward fell"),
        (lambda x: rl_step(0.5, 0.5, 1 if x < 0.7 else None), "Updates are being skipped"),
        (lambda x: rl_step(x / 2, 0.5) | {"val-core/a/acc/mean@1": x}, ""),
        (lambda x: rl_step(x / 2, 0.5) | {"val-core/a/acc/mean@1": 0}, "has not risen"),
        (lambda x: {"train/loss": 2 - x, "train/grad_norm": 1}, ""),
        (lambda x: {"train/loss": 1 + 4 * x, "train/grad_norm": 1}, "the loss rose"),
    ],
)
def test_a_curve_is_named_only_if_it_is_unhealthy(at, said, tmp_path):
    rows = [{"step": step} | at(step / 100) for step in range(1, 101)]
    found = findings(Run(tmp_path, load_config([f"{ROLLOUT}.n=8"]), rows))
    assert [said in text for text in found] == [True] * bool(said)


def test_charts_give_each_run_its_own_values(tmp_path):
    first = [{"step": 1, "actor/entropy": 0.5}, {"step": 2, "actor/entropy": None}]
    first.append({"step": 3, "actor/entropy": 0.25, "timing_s/update_actor": 4})
    second = [{"step": 7, "actor/entropy": 2, "timing_s/gen": 3, "timing_s/update_actor": 1}]
    runs = [Run(tmp_path, load_config([]), rows) for rows in (first, second)]
    (entropy,), (time,) = curves(runs).values(), costs(runs).values()
    assert {line.get_label(): line.get_xydata().tolist() for line in entropy.lines} == {
        "run 1 actor/entropy, last 0.25": [[1, 0.5], [3, 0.25]],
        "run 2 actor/entropy, last 2": [[7, 2]],
    }
    assert [label.get_text() for label in time.get_yticklabels()] == [
        "generation",
        "actor's update",
    ]
    assert [bar.get_width() for bar in time.patches] == pytest.approx([nan, 4, 3, 1], nan_ok=True)


def test_a_metric_has_one_style_in_all_runs_and_shares_it_with_no_other(tmp_path):
    scores = {f"val-core/{source}/acc/mean@1": 0.5 for source in "abcdefghijkl"}
    last_only = {"val-core/l/acc/mean@1": 0.5}
    runs = [Run(tmp_path, load_config([]), [{"step": 1} | row]) for row in (scores, last_only)]
    (chart,) = curves(runs).values()
    *first, second = [(line.get_marker(), line.get_linestyle()) for line in chart.lines]
    assert len(set(first)) == 12 and second == first[-1]


@pytest.mark.parametrize(
    ("values", "ticks"),
    [([1, 20, 1000], "200 400"), ([1, 2, 1000], "10 100"), ([0, 2, 1000], "200 400")],
)
def test_a_spike_gets_a_logarithmic_axis_unless_that_would_hide_a_value(values, ticks, tmp_path):
    rows = [{"step": step, "actor/grad_norm": value} for step, value in enumerate(values)]
    assert ticks in text_of_only_chart(tmp_path, rows)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["<b>&amp;", "$x^$", "数学", "हिन्दी", "a\0\x1b\ud800\uffff"])
def test_a_name_in_a_chart_stays_text_under_any_matplotlibrc(name, tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):
        text = text_of_only_chart(tmp_path, [{"step": 1, f"val-core/{name}/acc/mean@1": 1}])
    assert f"val-core/{name.split(chr(0))[0]}" in text


def text_of_only_chart(folder, rows):
    (chart,) = draw_charts([Run(folder, load_config([]), rows)])["curves"]
    return " ".join(
        text.text for text in ElementTree.fromstring(chart["svg"]).iterfind(".//{*}text")
    )


@pytest.mark.parametrize(("steps", "said"), [(3, "step 3 is too early"), (12, "looks wrong.")])
def test_a_short_run_is_not_called_healthy(steps, said, tmp_path, capsys):
    assert main(["report", str(write_run(tmp_path / "run", steps))]) == 0
    assert said in capsys.readouterr().out


def test_a_folder_that_is_no_run_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path)])
    assert f"{tmp_path} is no run's folder" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_the_filters_work_and_text_stays_text(tmp_path):
    from playwright.sync_api import sync_playwright

    runs, out = [str(write_run(tmp_path / name)) for name in ("<b>one", "two")], tmp_path / "r.html"
    assert main(["report", *runs, f"--out={out}"]) == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        trouble = []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: trouble.append(request.url))
        page.goto(out.as_uri())
        assert trouble == [out.as_uri()] and page.title() == "hybrid3d report"
        assert page.locator("img:not(.chart), b").count() == 0
        assert page.evaluate("[...document.images].map((i) => i.naturalWidth > 0)") == [True] * 3
        assert page.locator("pre.environment").first.text_content().startswith(MARKUP[:45])
        assert page.text_content("#count") == "12 of 12 groups"
        page.select_option("#step", "training step 2")
        page.fill("#least", "1.4")
        assert page.text_content("#count") == "3 of 12 groups"
        assert page.locator(".group").first.locator(".response").count() == 3
        page.select_option("#source", "b")
        assert page.text_content("#count") == "0 of 12 groups"
