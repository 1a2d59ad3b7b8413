"""Pruning spares the best checkpoints, those being read, and all that others have written."""

import json
import shutil

import pytest

from hybrid3d.checkpoint import export as exporting
from hybrid3d.cli import main
from hybrid3d.commands import evaluate
from hybrid3d.errors import InputError
from hybrid3d.runs.best import best_checkpoint, note_scoring
from hybrid3d.runs.folder import checkpoints, latest_in
from hybrid3d.runs.pruning import prune
from hybrid3d.runs.reading import reading_one_of
from tests import ROOT, tiny


def save(run, step, source="format-2", **summary):
    path = shutil.copytree(ROOT / "tests" / source, run / f"global_step_{step}") / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | summary))
    return path.parent


def log_scores(run, scores):
    rows = [{"step": step, "val-core/a/acc/mean@1": score} for step, score in scores.items()]
    tiny.write_rows(run / "metrics.jsonl", rows)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_the_last_checkpoints_and_the_best_are_kept(tmp_path):
    scores = {1: 0.2, 2: 0.9, 3: 0.4, 10: None, 11: 0.5}
    for step in scores:
        (tmp_path / f"global_step_{step}").mkdir()
    log_scores(tmp_path, scores | {7: 1.0})
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "global_step_4").symlink_to(tmp_path / "elsewhere")
    prune(tmp_path, keep=2)
    assert (tmp_path / "elsewhere").exists()
    assert [*checkpoints(tmp_path)] == [2, 10, 11]


@pytest.mark.parametrize("source", ["format-1", "format-2", "format-3"])
def test_files_that_others_have_added_stay_where_they_are(source, tmp_path):
    for step in 1, 2, 3:
        save(tmp_path, step, source)
    first = tmp_path / "global_step_1"
    assert main(["export", str(ROOT / "tests/format-1"), str(first / "exported")]) == 0
    exported = {f"exported/{name}" for name in files_in(first / "exported")}
    added = {"actor/notes.txt", "actor/huggingface/model.safetensors"}
    for name in added:
        (first / name).write_text("mine")
    prune(tmp_path, keep=1)
    assert files_in(first) == exported | added | {"PRUNED"}
    assert {path.name for path in tmp_path.iterdir()} == {"global_step_1", "global_step_3"}
    assert [*checkpoints(tmp_path)] == [3]


def test_only_timed_saves_expire_by_default_and_never_those_of_another_experiment(tmp_path):
    ours, theirs = ({"command": name, "weights": {"actor": 7}} for name in ("train", "sft"))
    save(tmp_path, 1, origin=theirs, timed=True)
    for step in range(2, 7):
        save(tmp_path, step, origin=ours, timed=step != 3)
    prune(tmp_path, keep=2, only_timed=True)
    assert [*checkpoints(tmp_path)] == [1, 3, 5, 6]
    prune(tmp_path, keep=1)
    assert [*checkpoints(tmp_path)] == [1, 6]


def test_the_best_is_chosen_among_the_steps_that_were_scored_as_the_latest(tmp_path, capsys):
    run = tmp_path / "run"
    for step in range(1, 6):
        save(run, step)
    with pytest.raises(InputError, match=r"--best: no checkpoint .* trainer\.test_freq"):
        best_checkpoint(run)
    with pytest.raises(InputError, match="--best needs a run's folder"):
        best_checkpoint(run / "global_step_1")
    log_scores(run, {1: 0.9, 2: 0.8, 3: 0.1, 4: 0.3, 5: 0.2})
    assert best_checkpoint(run).name == "global_step_1"
    note_scoring(run, 5, 66, changed=False)
    assert best_checkpoint(run).name == "global_step_1"
    for step in 3, 4, 5:
        note_scoring(run, step, 77, changed=True)
    assert main(["export", str(run), str(tmp_path / "out"), "--best"]) == 0
    assert capsys.readouterr().out.endswith("global_step_4\n")
    prune(run, keep=1)
    assert [*checkpoints(run)] == [1, 4, 5]


def test_export_and_eval_keep_their_checkpoint_while_the_run_goes_on(tmp_path, monkeypatch):
    run = tmp_path / "run"
    save(run, 1)

    def go_on():
        save(run, max(checkpoints(run)) + 1)
        prune(run, keep=1)

    find_damage = exporting.find_damage
    monkeypatch.setattr(exporting, "find_damage", lambda *given: go_on() or find_damage(*given))
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    assert [*checkpoints(run)] == [1, 2]

    load = evaluate.load
    monkeypatch.setattr(evaluate, "load", lambda *given: go_on() or load(*given))
    monkeypatch.setattr("hybrid3d.launch.launch", lambda *_: 0)
    lengths = "data.max_prompt_length=8", "data.max_response_length=8"
    assert main(["eval", "--checkpoint", str(run), "data.val_files=x.jsonl", *lengths]) == 0
    assert [*checkpoints(run)] == [2, 3]


def test_a_checkpoint_that_is_pruned_anyway_is_replaced_or_named_as_such(tmp_path, capsys):
    first = save(tmp_path, 1)
    save(tmp_path, 2)
    prune(tmp_path, keep=1)
    late = [first]
    with reading_one_of(tmp_path, lambda run: late.pop() if late else latest_in(run)) as found:
        assert found.name == "global_step_2"
    for arguments in ["export", first, tmp_path / "out"], ["eval", "--checkpoint", first]:
        with pytest.raises(SystemExit, match="2"):
            main([*map(str, arguments)])
        assert "may have pruned it, and now has those of steps 2" in capsys.readouterr().err
    with pytest.raises(InputError, match="there is no checkpoint"):  # noqa: SIM117
        with reading_one_of(tmp_path, latest_in) as found:
            shutil.rmtree(found)
            (found / "actor/index.json").read_text()
