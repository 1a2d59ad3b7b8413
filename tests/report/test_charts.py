"""What the report's charts and tables are given to show."""

from math import inf, nan

import pytest

from hybrid3d.cli import main
from hybrid3d.commands.report.charts import costs, curves
from hybrid3d.commands.report.comparison import run_names, validation_scores
from hybrid3d.commands.report.run import Run
from hybrid3d.config import load_config
from hybrid3d.monitor.episodes import EVENTS
from tests.report.runs import write_metrics

CONFIG = load_config([])


def run_of(folder, *rows):
    return Run(folder, CONFIG, [{"step": step} | row for step, row in enumerate(rows, 1)])


def test_charts_give_each_run_its_own_values(tmp_path):
    first = [{"actor/entropy": 0.5}, {}, {"actor/entropy": 0.25, "timing_s/update_actor": 6}]
    second = [{"actor/entropy": 2, "timing_s/gen": 3, "timing_s/update_actor": 1}]
    runs = [run_of(tmp_path, *rows) for rows in (first, second)]
    (entropy,) = curves(runs)
    lines = [(line["run"], line["steps"], line["values"]) for line in entropy["lines"]]
    assert lines == [(0, [1, 3], [0.5, 0.25]), (1, [1], [2])]
    time = costs(runs)[0]
    assert time["labels"] == ["generation", "actor's update"]
    assert time["bars"] == [[None, 2], [3, 1]]


@pytest.mark.parametrize("value", [None, nan, inf])
def test_a_value_that_is_not_finite_keeps_its_step(value, tmp_path):
    (chart,) = curves([run_of(tmp_path, {"train/loss": 2}, {"train/loss": value})])
    assert chart["lines"][0]["values"] == [2, None]


def test_each_count_source_and_supervised_curve_is_drawn_once(tmp_path):
    names = [f"agent/{name}" for name in [*EVENTS, "failed_episodes", "restarts"]]
    names += [f"val-aux/{name}" for name in names]
    names += [f"val-core/source [{index}]/acc/mean@1" for index in range(40)]
    names += [f"{part}/{n}" for part in ("train", "val") for n in ("loss", "grad_norm", "accuracy")]
    charts = curves([run_of(tmp_path, dict.fromkeys(names, 1))])
    assert sorted(line["metric"] for chart in charts for line in chart["lines"]) == sorted(names)


def test_a_findings_metric_is_drawn_even_if_no_chart_has_it(tmp_path):
    run = run_of(tmp_path, {"actor/entropy": 1, "rollout/tail_share": 1, "other": 1})
    charts = curves([run], ["rollout/tail_share", "actor/entropy"])
    assert [chart["title"] for chart in charts] == ["Entropy", "rollout/tail_share"]


def test_the_time_of_validation_and_saving_is_shared_among_all_steps(tmp_path):
    last = {"timing_s/gen": 2, "timing_s/testing": 10, "timing_s/save_checkpoint": 6}
    bars, by_step = costs([run_of(tmp_path, {"timing_s/gen": 4}, last)])
    shown = dict(zip(bars["labels"], bars["bars"][0], strict=True))
    assert shown == {"generation": 3, "validation": 5, "saving": 3}
    assert [line["values"] for line in by_step["lines"]] == [[4, 2], [10], [6]]


def test_a_metric_has_one_style_in_all_runs_and_shares_it_with_no_other(tmp_path):
    scores = {f"val-core/{source}/acc/mean@1": 0.5 for source in "abcdefghijkl"}
    last_only = {"val-core/l/acc/mean@1": 0.5}
    (chart,) = curves([run_of(tmp_path, scores), run_of(tmp_path, last_only)])
    *first, second = [line["style"] for line in chart["lines"]]
    assert len(set(first)) == 12
    assert second == first[-1]


@pytest.mark.parametrize(
    ("values", "logarithmic"),
    [([1, 20, 1000], False), ([1, 2, 1000], True), ([0, 2, 1000], False), ([None], False)],
)
def test_a_spike_gets_a_logarithmic_axis_unless_that_would_hide_a_value(
    values, logarithmic, tmp_path
):
    (chart,) = curves([run_of(tmp_path, *({"actor/grad_norm": value} for value in values))])
    assert chart["logarithmic"] == logarithmic


def test_the_best_score_is_the_highest_and_the_best_loss_the_lowest(tmp_path):
    a, b = (f"val-core/{source}/acc/mean@1" for source in "ab")
    rl = run_of(tmp_path, {a: 0.25, b: 0.25}, {a: 0.75, b: 0.25}, {a: 1, b: None})
    sft = run_of(tmp_path, *({"val/loss": loss} for loss in (2, 1, 3)))
    rows = {row["name"]: row["cells"] for row in validation_scores([rl, sft])}
    assert list(rows) == ["mean over the sources", a, b, "val/loss"]
    mean = {"best": {"step": 2, "value": 0.5}, "last": {"step": 3, "value": None}}
    loss = {"best": {"step": 2, "value": 1}, "last": {"step": 3, "value": 3}}
    assert rows["mean over the sources"] == [mean, None]
    assert rows["val/loss"] == [None, loss]


@pytest.mark.parametrize(
    ("paths", "names"),
    [(["x/a", "y/b"], ["a", "b"]), (["x/run", "y/run"], ["x/run", "y/run"])],
)
def test_runs_are_named_by_what_tells_their_paths_apart(paths, names, tmp_path):
    assert run_names([run_of(tmp_path / path) for path in paths]) == names


def test_no_secret_of_a_config_is_in_the_page(tmp_path):
    key = "reward.custom_reward_function.reward_kwargs"
    runs = []
    for name in "one", "two":
        settings = f"+{key}.api_key=hush-{name}-123", f"+{key}.url=http://u:pw-{name}-456@host"
        folder = write_metrics(tmp_path / name, [{"step": 1}], *settings, f"+{key}.mode=as-{name}")
        assert f"hush-{name}" in (folder / "config.yaml").read_text()
        runs.append(str(folder))
    assert main(["report", *runs]) == 0
    page = (tmp_path / "one/report.html").read_text()
    texts = "as-two", "hush-one", "hush-two", "pw-one", "pw-two"
    assert [text for text in texts if text in page] == ["as-two"]


def test_a_folder_that_is_no_run_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path)])
    assert f"{tmp_path} is no run's folder" in capsys.readouterr().err
