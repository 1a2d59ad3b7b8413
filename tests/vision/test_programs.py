"""SFT, DPO, a user's own loop and the other commands on images, against transformers."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import transformers

from hybrid3d import Sample
from hybrid3d.checkpoint.export import export
from hybrid3d.config import load_config
from hybrid3d.config.dump import dump_config
from hybrid3d.config.programs import PROGRAMS
from hybrid3d.job.job import resolve
from tests import oracle, ranks, tiny
from tests.commands import command
from tests.vision import oracle as vision_oracle
from tests.vision.formats import encoded
from tests.vision.tiny_vlm import picture

pytestmark = pytest.mark.ranks

QUESTIONS = [
    ("<image>What?", [picture(0)]),
    ("<image>What?", [picture(1)]),
    ("a<image>b<image>", [picture(2, 8, 20), picture(3, 16, 12)]),
    ("Nothing.", []),
]


def said(role, content):
    return [{"role": role, "content": content}]


def their_log_probs(model, folder, question, pictures, answer, whole_turn=False, **options):
    """Of the answer up to its stop token, or with all that the template writes after that."""
    asked = vision_oracle.messages_of({"prompt": said("user", question), "images": pictures})
    prompt, pixels = vision_oracle.processed(folder, asked, **options)
    chat = asked + said("assistant", answer)
    ids, _ = vision_oracle.processed(folder, chat, add_generation_prompt=False, **options)
    response = ids[len(prompt) :] if whole_turn else ids[len(prompt) : -1]
    return vision_oracle.log_probs_and_entropy(model, prompt, response, pixels)[0]


def gradients_of(model, loss):
    loss.backward()
    gradients = oracle.as_stored(model, lambda parameter: parameter.grad.clone())
    assert any(oracle.TOWER.search(name) and x.any() for name, x in gradients.items())
    return [gradients]


def write_rows(path, columns):
    rows = [
        columns(question) | {"images": [{"bytes": encoded(each)} for each in pictures]}
        for question, pictures in QUESTIONS
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def settings(folder, rows, out):
    return [
        *[f"model.path={folder}", f"data.train_files={rows}", f"trainer.default_local_dir={out}"],
        *["data.train_batch_size=4", "data.max_length=200", "trainer.total_epochs=1"],
        *["trainer.logger=console", "model.load_vision_tower=true"],
    ]


def train(world, name, overrides):
    from hybrid3d import Session
    from hybrid3d.main_sft import run_trainer

    job = resolve(load_config(overrides, program=PROGRAMS[name]), world.size)
    with Session.for_training(job, world) as session:
        gradients = ranks.record_gradients(ranks.model(session))
        run_trainer(session)
    return gradients


def test_sft_equals_transformers_and_its_export_has_the_processors_options(vlms, tmp_path):
    folder = vlms("qwen2_5_vl")
    rows = write_rows(
        tmp_path / "rows.parquet",
        lambda question: {"messages": said("user", question) + said("assistant", "It.")},
    )
    (left := tmp_path / "run/.images-killed").mkdir(parents=True)
    overrides = [*settings(folder, rows, left.parent), "+data.mm_processor_kwargs.max_pixels=100"]
    recorded = ranks.run(2, train, "sft", overrides)
    assert not list(left.parent.glob(".images*"))

    model = vision_oracle.load(folder)
    size = {"shortest_edge": 32, "longest_edge": 100}
    options = {"processor_kwargs": {"size": size}}
    log_probs = [their_log_probs(model, folder, *each, "It.", **options) for each in QUESTIONS]
    oracle.assert_same_gradients(recorded, gradients_of(model, -torch.cat(log_probs).mean()))

    export(tmp_path / "run/global_step_1", tmp_path / "export")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "export")
    assert dict(processor.image_processor.size) == size


def test_dpo_equals_transformers(vlms, tmp_path):
    folder = vlms("gemma3")
    rows = write_rows(
        tmp_path / "rows.parquet",
        lambda question: {"prompt": said("user", question), "chosen": "Yes", "rejected": "No"},
    )
    recorded = ranks.run(1, train, "dpo", settings(folder, rows, tmp_path / "run"))

    model = vision_oracle.load(folder)
    losses = []
    for each in QUESTIONS:
        chosen, rejected = (
            their_log_probs(model, folder, *each, answer, whole_turn=True).sum()
            for answer in ("Yes", "No")
        )
        gap = chosen - rejected
        losses.append(-F.logsigmoid(0.1 * (gap - gap.detach())))
    oracle.assert_same_gradients(recorded, gradients_of(model, torch.stack(losses).mean()))


REWARDS = """
import json

import numpy as np


def brightness(images):
    return sum(float(np.asarray(each).mean()) for each in images)


def verls(images, prompt, row):
    json.dumps([prompt, row])
    return brightness(images)


def trls(completions, images):
    return [brightness(each) for each in images]
"""


def brightness(pictures):
    return sum(sum(each.tobytes()) / len(each.tobytes()) for each in pictures)


def own_loop(world, overrides):
    with ranks.session_for(world, overrides) as session:
        rows = [{"prompt": question, "images": pictures} for question, pictures in QUESTIONS]
        scores = session.score(session.generate(rows))
        session.validate()
        samples = []
        for question, pictures in QUESTIONS:
            messages = said("user", question) + said("assistant", "It.")
            samples += session.samples_of({"messages": messages, "images": pictures})
        row = session.next_rows()[0]
        ids, mask = [*row.ids, 30], [0] * len(row.ids) + [1]
        session.batch([Sample.of(ids, mask, row.images)])
        with pytest.raises(ValueError, match="an image's tokens but not the image"):
            session.batch([Sample.of(ids, mask)])
        batch = session.batch(samples)
        return scores, batch.sum_per_response(session.log_probs(batch))


def test_a_program_gives_pictures_and_rewards_see_them_in_every_command(vlms, tmp_path):
    folder = vlms("idefics3")
    rows = write_rows(tmp_path / "rows.parquet", lambda question: {"prompt": question})
    (reward := tmp_path / "reward.py").write_text(REWARDS)
    overrides = tiny.overrides(
        folder,
        rows,
        tmp_path,
        custom_reward_function__path="null",
        reward__functions=f"{{verls:{{path:{reward}}},trls:{{path:{reward}}}}}",
        data__shuffle=False,
        data__val_files=rows,
        data__max_prompt_length=160,
        data__max_response_length=8,
        rollout__n=2,
        trainer__validation_data_dir=tmp_path / "held-out",
    )
    wanted = [2 * brightness(pictures) for _, pictures in QUESTIONS]
    ((scores, log_probs),) = ranks.run(1, own_loop, overrides)
    assert scores[::2].tolist() == pytest.approx(wanted)
    model = vision_oracle.load(folder)
    theirs = [their_log_probs(model, folder, *each, "It.").sum().item() for each in QUESTIONS]
    assert log_probs.tolist() == pytest.approx(theirs, rel=1e-5)

    run = tmp_path / "run"
    (run / "config.yaml").write_text(dump_config(load_config(overrides)))
    before = sorted(run.rglob("*"))
    (scratch := tmp_path / "scratch").mkdir()
    status, output = command("rescore", run, TMPDIR=str(scratch))
    assert status == 0 and "0 of 4 scores changed" in output, output
    status, output = command("check", *overrides, TMPDIR=str(scratch))
    assert status == 0 and "4 x <image>" in output, output
    assert f'"score": {wanted[0]:.0f}'[:-1] in output
    status, output = command("eval", *overrides, TMPDIR=str(scratch))
    assert status == 0 and f"{sum(wanted) / 4:.2f}"[:-1] in output, output
    assert sorted(run.rglob("*")) == before and not list(scratch.glob(".images*"))
