"""The page's controls, in Chromium."""

import pytest
from playwright.sync_api import expect

from hybrid3d.commands.report import page as page_module
from hybrid3d.diagnosis.finding import Finding
from hybrid3d.diagnosis.verdict import Verdict
from tests import ranks, tiny
from tests.agents.runs import LONG, mixed_rows
from tests.agents.scripted import LOOPS, TOOLS
from tests.report.runs import MARKUP, write_metrics, write_run

expect.set_options(timeout=30_000)  # The cores may be busy.


def chart_of(page, title):
    return page.locator(".chart", has=page.get_by_role("heading", name=title, exact=True))


def middle_of(locator):
    locator.evaluate("(node) => node.scrollIntoView({block: 'center'})")  # with room around it
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def scores_of_first_group(page):
    return page.locator(".group").first.locator("h3").all_text_contents()


def test_samples_are_filtered_and_sorted_and_the_choices_survive(open_report, tmp_path):
    page = open_report(write_run(tmp_path / "one"), write_run(tmp_path / "two", steps=2, groups=3))
    assert page.text_content("#count") == "12 of 12 groups"
    assert page.locator(".group").count() == 10
    page.click("#more")
    assert page.locator(".group").count() == 12
    page.select_option("#sort", "longest")
    assert scores_of_first_group(page) == ["score 0", "score 0.25", "score 0.5"]
    page.select_option("#sort", "highest score")
    assert scores_of_first_group(page) == ["score 3.5", "score 3.25", "score 3"]
    page.select_option("#step", "training step 3")
    page.fill("#least", "1.4")
    assert page.text_content("#count") == "3 of 4 groups"
    page.locator("#most").press_sequentially("2.1")
    assert page.text_content("#count") == "2 of 4 groups"
    page.select_option("#source", "b")
    assert page.text_content("#count") == "0 of 4 groups"
    page.select_option("#source", index=2)
    page.fill("#text", "Question 2")

    page.select_option("#run", "two")
    controls = "#filters select, #filters input"
    chosen = page.locator(controls).evaluate_all("(all) => all.map((each) => each.value)")
    assert chosen[:2] + chosen[3:] == [
        "two",
        "training step 3",
        "1.4",
        "2.1",
        "Question 2",
        "highest score",
    ]
    page.reload()
    assert page.locator(controls).evaluate_all("(all) => all.map((each) => each.value)") == chosen
    assert page.text_content("#count") == "1 of 3 groups"
    assert "the nearest is training step 2" in page.text_content("#left-out")
    assert scores_of_first_group(page) == ["score 2.5", "score 2.25", "score 2"]


def test_a_chart_shows_values_zooms_and_opens_a_steps_samples(open_report, tmp_path):
    page = open_report(write_run(tmp_path / "run", steps=5))
    chart = chart_of(page, "Reward")
    plot = chart.locator(".plot")
    width = "(plot) => plot.layout.xaxis.range[1] - plot.layout.xaxis.range[0]"
    x, y = middle_of(chart.locator(".point").nth(1))
    page.mouse.move(x, y)
    expect(chart.locator(".hovertext")).to_contain_text("step 2: 0.5")
    page.mouse.move(x, y + 5)
    page.mouse.click(x, y + 20, delay=100)  # A hand presses as it arrives, and is slow to let go.
    expect(page.locator("#step")).to_have_value("training step 2")
    expect(page.locator(".group").first).to_be_in_viewport()

    x, y = middle_of(chart.locator(".point").nth(2))
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 90, y, steps=3)
    page.mouse.up()
    assert plot.evaluate(width) < 2
    page.mouse.dblclick(x, y)
    page.wait_for_function(f"(plot) => ({width})(plot) > 4", arg=plot.element_handle())
    chart.locator(".legend button").click()
    expect(chart.locator(".point")).to_have_count(0)
    assert page.input_value("#step") == "training step 2"


def test_runs_are_compared_by_name_and_colour_and_text_stays_text(open_report, tmp_path):
    settings = ["actor_rollout_ref.actor.optim.lr=0.5", "trainer.project_name=<b>p"]
    page = open_report(write_run(tmp_path / "<b>one"), write_run(tmp_path / "two", 2, 4, settings))
    differences = page.locator("#differences tr").all_inner_texts()
    assert [row.split() for row in differences] == [
        ["<b>one", "two"],
        ["actor_rollout_ref.actor.optim.lr", "1e-06", "0.5"],
        ["trainer.project_name", "hybrid3d", "<b>p"],
    ]
    assert page.locator("#scores td").last.text_content() == "best 1 at step 1, last 1 at step 2"
    chart = chart_of(page, "Held-out score")
    dots = page.locator("#findings .dot").evaluate_all(
        "(all) => all.map((x) => x.style.background)"
    )
    lines = chart.locator(".js-line").evaluate_all("(all) => all.map((x) => x.style.stroke)")
    assert lines == dots
    assert len(set(dots)) == 2

    name = f"<b>one: val-core/{MARKUP}/acc/mean@1".replace("\ud800", "\\ud800")
    assert chart.locator(".legend button").first.text_content() == f"{name}, last 1"
    page.mouse.move(*middle_of(chart.locator(".point").nth(2)))
    expect(chart.locator(".hovertext")).to_contain_text(name)
    assert page.locator("pre.environment").first.text_content().startswith(MARKUP[:55])
    assert page.locator("img, b").count() == 0
    assert page.title() == "hybrid3d report"


def test_a_finding_is_marked_and_leads_to_its_samples(open_report, tmp_path, monkeypatch):
    overrides = "a.b=1", "c=[x, y]"
    finding = Finding("k", "It fell.", "<b>Why.", "Do so.", overrides, 23, "critic/score/mean")
    verdict = Verdict([finding], ["the reward"], ["entropy, which is not logged"])
    monkeypatch.setattr(page_module, "diagnose", lambda history: verdict)
    monkeypatch.setattr(page_module, "SAMPLE_BYTES", 25_000)
    page = open_report(write_run(tmp_path / "run", steps=40, groups=10))
    text = page.inner_text("#findings")
    for part in "It fell.", "<b>Why.", "Do so.", "Checked: the reward.", "which is not logged":
        assert part in text
    assert "Not shown" not in text
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "a.b=1 'c=[x, y]'"
    plot = chart_of(page, "Reward").locator(".plot")
    assert plot.evaluate("(plot) => plot.layout.shapes.map((shape) => shape.x0)") == [23]
    page.get_by_role("button", name="Read the samples of step 23").click()
    assert "training step 23" in page.locator(".group").first.inner_text()
    left_out = "Left out of this step: 8 of 10 groups, with 24 of 30 responses."
    assert page.text_content("#left-out") == left_out
    assert "of the 40 training steps" in page.text_content("#coverage")


def test_sft_shows_its_nan_and_no_word_of_samples(open_report, tmp_path):
    losses = {1: 2, 2: 1.5, 3: None}
    rows = [{"step": step, "train/loss": loss} for step, loss in losses.items()]
    rows[1]["val/loss"] = 1.75
    page = open_report(write_metrics(tmp_path / "run", rows))
    chart = chart_of(page, "Loss")
    legend = chart.locator(".legend button").all_text_contents()
    assert legend == ["train/loss, last NaN", "val/loss, last 1.75 at step 2"]
    page.mouse.move(*middle_of(chart.locator(".point").last))
    expect(chart.locator(".hovertext")).to_contain_text("step 3: NaN")
    assert "samples" not in page.inner_text("body").lower()
    assert "_data_dir" not in page.inner_text("body")
    assert "actor_rollout_ref" not in page.inner_text("body")


@pytest.mark.ranks
def test_a_real_tool_run_goes_from_its_dump_to_the_page(open_report, models, job, tmp_path):
    overrides = job(models("llama", **LONG), steps=1, **mixed_rows(tmp_path))
    ranks.run(1, ranks.just_fit, [*overrides, TOOLS[0], LOOPS])
    lines = tiny.read_lines(tmp_path / "samples/1.jsonl")
    page = open_report(tmp_path / "run")
    assert page.text_content("#left-out") == "Nothing of this step is left out."
    assert page.locator(".response").count() == 16 < len(lines)
    replies = [
        turn["content"]
        for line in lines
        for turn in line.get("turns", [])
        if turn["role"] == "environment"
    ]
    assert replies
    assert sorted(page.locator("pre.environment").all_text_contents()) == sorted(replies)
    assert page.locator("pre.history").count() == len(lines) - 16
    episode = page.locator(".response", has=page.locator("pre.environment")).first
    labels = ["turn 1: assistant", "turn 2: tool or environment", "turn 3: assistant"]
    assert episode.locator(".role").all_text_contents()[:3] == labels
    calls = tiny.read_lines(tmp_path / "run/metrics.jsonl")[0]["agent/tool_calls"]
    legends = page.locator(".legend button").all_text_contents()
    assert {f"agent/tool_calls, last {calls}", "agent/tool_crashes, last 0"} <= set(legends)
