"""An output folder holds one experiment, and a resumed run says what has changed."""

import json
import shutil
from functools import partial

import pytest
import yaml
from safetensors.torch import load_file, save_file

from hybrid3d.checkpoint.export import export
from hybrid3d.checkpoint.weights import open_weights, sampled_checksum
from hybrid3d.config import load_config
from hybrid3d.config.dump import dump_config
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.models.families import read_model_spec
from hybrid3d.runs.changes import SCORING_INPUTS, changed_settings, scoring_checksum, settings_in
from hybrid3d.runs.folder import checkpoints
from hybrid3d.runs.source_code import code_checksum
from hybrid3d.startup.experiment import _code_checksums
from tests import ROOT, ranks, tiny
from tests.checkpoints import contents
from tests.forked_launcher import hybrid3d

PATH = "actor_rollout_ref.model.path"
RATE = "actor_rollout_ref.actor.optim.lr"


def forget_the_origin(checkpoint):
    """Make a checkpoint like those of the first release."""
    summary = json.loads((checkpoint / "checkpoint.json").read_text())
    del summary["origin"], summary["inputs"]
    (checkpoint / "checkpoint.json").write_text(json.dumps(summary))
    (checkpoint / "config.yaml").unlink()


def assert_refused(overrides, folder, reason):
    before = contents(folder)
    run = ranks.Launched(1, overrides)
    assert run.statuses() == [2] and reason in run.output(), run.output()
    for way_on in "default_local_dir", "resume_mode=disable", "resume_from_path=":
        assert way_on in run.output()
    assert contents(folder) == before


@pytest.mark.ranks
def test_a_run_resumes_unasked_only_from_its_own_weights_wherever_they_lie(models, job, tmp_path):
    run, model = tmp_path / "run", shutil.copytree(models("llama"), tmp_path / "model")
    other = models("llama", seed=1)
    job = partial(job, trainer__save_freq="null")
    ranks.Launched(1, job(model, steps=1)).succeeds()
    assert_refused(job(other), run, "was trained from other weights")

    moved = model.rename(tmp_path / "moved")
    assert "resumed from" in ranks.Launched(2, job(moved)).succeeds()

    forget_the_origin(run / "global_step_2")
    assert_refused(job(other, steps=3), run, "was trained from other weights")
    asked = {
        "trainer__resume_mode": "resume_path",
        "trainer__resume_from_path": run / "global_step_2",
    }
    said = ranks.Launched(1, job(other, steps=3, **asked)).succeeds()
    assert "was trained from other weights" in said and [*checkpoints(run)] == [1, 2, 3]
    assert load_config([str(run / "config.1.yaml")]).model.path == str(moved)


@pytest.mark.ranks
def test_train_does_not_resume_or_prune_a_run_of_sft(models, job, tmp_path):
    assert hybrid3d("sft", *tiny.sft_overrides(models("llama"), tmp_path, rows=4)).status == 0
    overrides = job(models("llama"), trainer__max_actor_ckpt_to_keep=1)
    assert_refused(overrides, tmp_path / "run", "was saved by `hybrid3d sft`")
    forget_the_origin(tmp_path / "run/global_step_1")
    assert_refused(overrides, tmp_path / "run", "was saved by `hybrid3d sft`")


# Its mean falls from each step's validation to the next.
REWARD = """
import pathlib, zlib
from helper import SCALE
def compute_score(solution_str, **_):
    steps = len([*pathlib.Path(__file__).with_name("samples").glob("*")])
    return SCALE * (9 - steps) + zlib.crc32(solution_str.encode()) / 2**36
"""


@pytest.mark.ranks
def test_a_resume_lists_its_changes_and_the_best_is_not_chosen_across_them(models, job, tmp_path):
    run, held_out = tmp_path / "run", tmp_path / "held-out.jsonl"
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "helper.py").write_text("SCALE = 100")
    tiny.write_rows(held_out, [tiny.row("q", "1", "first")])
    overrides = job(
        models("llama"),
        custom_reward_function__path=tmp_path / "reward.py",
        data__val_files=held_out,
        trainer="{save_freq:1,test_freq:1,max_actor_ckpt_to_keep:1}",
    )
    last_line = ranks.Launched(1, overrides).succeeds().splitlines()[-1]
    assert last_line.startswith(
        f"the best checkpoint is {run}/global_step_1, with held-out score 8"
    )

    finished = contents(run)
    sweep = ranks.Launched(1, [*overrides, f"{RATE}=0.5"])
    assert sweep.statuses() == [2] and "trainer.resume_mode=disable" in sweep.output()
    assert f"{RATE}: 0.01 -> 0.5" in sweep.output() and "not compared" not in sweep.output()
    ranks.Launched(1, [*overrides, "trainer.log_val_generations=1"]).succeeds()
    assert contents(run) == finished

    (tmp_path / "helper.py").write_text("SCALE = 1")
    tiny.write_rows(held_out, [tiny.row("q", "2", "second")])
    (template := tmp_path / "template.jinja").write_text(f"new {tiny.TEMPLATE}")
    more = (
        f"actor_rollout_ref.model.custom_chat_template={template}",
        "trainer.total_training_steps=4",
    )
    said = ranks.Launched(1, [*overrides, *more, f"{RATE}=0.02"]).succeeds()
    for change in "the reward's code", "the truths of data.val_files", "the chat template":
        assert f"\n  {change}\n" in said
    assert "the truths of data.train_files" not in said and "not compared" in said
    assert f"the best checkpoint is {run}/global_step_2, with held-out score 7.0" in said
    assert [*checkpoints(run)] == [1, 2, 4]
    configs = (load_config([str(path / "config.yaml")]) for path in checkpoints(run).values())
    assert [config.actor.optim.lr for config in configs] == [0.01, 0.01, 0.02]
    assert "val-core/first/acc/mean@1" in tiny.read_lines(run / "earlier.1/metrics.jsonl")[2]


def dumped(*settings):
    return settings_in(dump_config(load_config(settings)))


def test_changed_keys_are_listed_without_the_values_that_may_be_secrets():
    key = "reward.custom_reward_function.reward_kwargs.api_key"
    now = dumped(f"+{key}=hunter2", "data.gen_batch_size=8", "trainer.resume_mode=disable")
    assert [*changed_settings(dumped(), now)] == ["data.gen_batch_size: its default -> 8", key]
    older_release = yaml.safe_load(dump_config(load_config([])))
    del older_release["data"]["seed"]
    assert not [*changed_settings(settings_in(yaml.safe_dump(older_release)), dumped())]


@pytest.mark.parametrize(
    ("setting", "comparable"),
    [
        (f"{RATE}=0.5", True),
        ("reward.num_workers=7", True),
        ("custom_reward_function.path=moved.py", True),
        ("+custom_reward_function.reward_kwargs.strict=true", False),
        ("actor_rollout_ref.rollout.val_kwargs.temperature=1", False),
        ("data.max_response_length=7", False),
    ],
)
def test_scores_stay_comparable_unless_the_way_to_measure_them_changes(setting, comparable):
    inputs = dict.fromkeys(SCORING_INPUTS, 0)
    same = scoring_checksum(dumped(), inputs) == scoring_checksum(dumped(setting), inputs)
    assert same == comparable


@pytest.mark.parametrize("where", ["{}/judges/main.py", "pkg://judges.main"])
def test_the_codes_checksum_follows_imports_and_not_the_place(where, tmp_path, monkeypatch):
    sources = {
        "__init__.py": "",
        "main.py": "import json\nfrom . import near\nraise SystemExit",
        "near.py": "from .far import X",
        "far.py": "X = 1",
        "unused.py": "",
    }

    def checksum(name, **edits):
        (tmp_path / name / "judges").mkdir(parents=True)
        for file, source in sources.items():
            (tmp_path / name / "judges" / file).write_text(edits.get(file[:-3], source))
        monkeypatch.chdir(tmp_path / name)
        return code_checksum(where.format(tmp_path / name))

    assert checksum("a") == checksum("b", unused="Y = 2") != checksum("c", far="X = 2")


def test_the_codes_checksum_covers_modules_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards").mkdir()
    (tmp_path / "rewards/main.py").write_text("import helper")
    (tmp_path / "helper.py").write_text("SCALE = 1")
    before = code_checksum("rewards/main.py")
    (tmp_path / "helper.py").write_text("SCALE = 2")
    assert code_checksum("rewards/main.py") != before


@pytest.mark.parametrize(
    ("name", "variable", "values", "comparable"),
    [
        ("scale", "SCALE", ["100", "1"], False),
        ("judge", "JUDGE_MODEL", ["small-judge", "large-judge"], False),
        ("judge", "JUDGE", ["http://node1.invalid/v1", "http://node2.invalid/v1"], True),
        ("api_key", "JUDGE", ["2c26b46b68ff", "fcde2b2edba5"], True),
        ("judge", "JUDGE_TOKEN", ["2c26b46b68ff", "fcde2b2edba5"], True),
    ],
)
def test_a_rewards_variable_changes_the_scoring_unless_it_is_a_key_or_an_address(
    name, variable, values, comparable, monkeypatch
):
    monkeypatch.setattr("hybrid3d.masking._replacements", {})
    found = []
    for value in values:
        monkeypatch.setenv(variable, value)
        setting = f"+custom_reward_function.reward_kwargs.{name}=${{oc.env:{variable}}}"
        inputs = dict.fromkeys(SCORING_INPUTS, 0) | _code_checksums(load_config([setting]))
        found.append(scoring_checksum(dumped(setting), inputs))
    assert (found[0] == found[1]) == comparable


def test_an_export_in_one_of_the_runs_own_checkpoints_is_refused_as_its_model(
    models, job, tmp_path
):
    model = shutil.copytree(models("llama"), tmp_path / "run/global_step_4/exported")
    with pytest.raises(InputError, match="lies in a checkpoint of trainer"):
        resolve(load_config(job(model, trainer__resume_mode="disable")), 1)
    beside = model.rename(tmp_path / "run/exported")
    resolve(load_config(job(beside)), 1)


def test_weights_are_known_by_their_values_in_any_form_and_layout(models, tmp_path):
    def checksum(folder, ranks=1):
        model = read_model_spec(folder)
        shares = (slice(rank, None, ranks) for rank in range(ranks))
        return sum(sampled_checksum(open_weights(folder, model), model, each) for each in shares)

    export(ROOT / "tests/format-1", tmp_path / "exported")
    assert checksum(ROOT / "tests/format-1/actor/huggingface") == checksum(tmp_path / "exported", 3)

    model = shutil.copytree(models("llama", vocab_size=3000), tmp_path / "model")
    before, tensors = checksum(model), load_file(model / "model.safetensors")
    tensors["lm_head.weight"][-1] += 1  # as after adding a token
    save_file(tensors, model / "new")
    (model / "new").replace(model / "model.safetensors")
    assert checksum(model) != before
