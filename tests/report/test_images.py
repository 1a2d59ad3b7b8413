"""Dumps name their images, and the report shows thumbnails of them."""

import base64
import json
from io import BytesIO

import numpy as np
import PIL.Image

from hybrid3d.batch.trajectory import EpisodeFacts, Reward
from hybrid3d.commands.report import page
from hybrid3d.monitor.dumps import dump
from hybrid3d.monitor.images import labelled_content
from hybrid3d.monitor.kept_samples import THUMBNAIL_BYTES, SampleKeeper
from hybrid3d.vision.decoding import digest_of, encode
from hybrid3d.vision.image import FileRange, Image, ImageTokens, PlacedImage
from tests import tiny
from tests.ranks import ALONE
from tests.report.runs import MARKUP, write_metrics

TOKENS = ImageTokens("", 1, (20, 25))
IMAGE_IDS = [9] * TOKENS.total


def decode(ids):
    return "".join(MARKUP if each == 0 else str(each) for each in ids)


def image_of(picture, path=None):
    encoded = encode(picture)
    if path:
        path.write_bytes(encoded)
    content = FileRange(str(path), 0, len(encoded)) if path else encoded
    return Image(digest_of(encoded, ()), content, TOKENS)


def noise(seed):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (256, 256, 3), "uint8"))


def response(group, image, reply=None):
    """A response to a prompt with an image. With `reply`, it is an episode that gets another."""
    ids = [2, 3, *IMAGE_IDS, 4] if reply else [2]
    mask = np.isin(ids, [2, 4])
    made = tiny.trajectory(group, [1, *IMAGE_IDS, 0], ids, mask, reward=Reward(0.0), text="2")
    made.prompt = made.prompt._replace(images=(PlacedImage(image, (1,)),))
    if reply:
        made.episode = EpisodeFacts(4, {})
        made.images = (PlacedImage(reply, (len(made.prompt.ids) + 2,)),)
    return made


def write_run(folder, steps):
    rows = [{"step": step} for step in range(1, len(steps) + 1)]
    write_metrics(folder, rows, f"trainer.rollout_data_dir={folder / 'dumps'}")
    (folder / "dumps").mkdir()
    for step, responses in enumerate(steps, 1):
        dump(str(folder / "dumps"), step, responses, decode, ALONE)
        SampleKeeper(folder, "training", decode, ALONE).keep(step, responses)
    return folder


def test_a_dump_names_each_image_and_the_page_shows_it_there(open_report, tmp_path):
    red = image_of(PIL.Image.new("RGB", (1000, 500), "red"), tmp_path / "red.png")
    blue = image_of(PIL.Image.new("RGB", (40, 80), "blue"))
    labels = [f"[image {each.digest[:12]}]" for each in (red, blue)]
    run = write_run(tmp_path / "run", [[response(0, red, reply=blue)]])

    (line,) = tiny.read_lines(run / "dumps/1.jsonl")
    assert line["input"] == f"1{labels[0]}{MARKUP}"
    assert line["output"] == f"23{labels[1]}4"
    assert [turn["content"] for turn in line["turns"]] == ["2", f"3{labels[1]}", "4"]
    in_file = {"bytes": red.content.size, "path": str(tmp_path / "red.png"), "offset": 0}
    assert line["images"] == [
        {"digest": red.digest, "start": 1, "tokens": 500, **in_file},
        {"digest": blue.digest, "start": 504, "tokens": 500, "bytes": len(blue.content)},
    ]

    (tmp_path / "red.png").unlink()
    shown = open_report(run).locator("#groups img")
    facts = (
        "all => all.map(x => [x.alt, x.naturalWidth, x.naturalHeight, x.previousSibling.className])"
    )
    assert shown.evaluate_all(facts) == [
        [labels[0], 256, 128, ""],
        [labels[1], 40, 80, "environment"],
    ]
    thumbnail = base64.b64decode(shown.first.get_attribute("src").partition(",")[2])
    assert np.allclose(PIL.Image.open(BytesIO(thumbnail)), (255, 0, 0), atol=3)


def test_thumbnails_are_bounded_in_a_step_and_in_the_page(tmp_path, monkeypatch):
    steps = [[response(g, image_of(noise([step, g]))) for g in range(4)] for step in range(5)]
    run = write_run(tmp_path, steps)
    kept = json.loads((run / "kept_samples/5.training.json").read_text())["thumbnails"]
    assert 0 < len(kept) < 4
    assert sum(map(len, kept.values())) <= THUMBNAIL_BYTES

    monkeypatch.setattr(page, "SAMPLE_BYTES", 4 * THUMBNAIL_BYTES)
    monkeypatch.setattr(page, "_html", json.dumps)
    page.write_report([run], None)
    samples = json.loads((run / "report.html").read_text())["runs"][0]["samples"]
    assert len(samples["steps"]) == 5
    assert samples["thumbnails"].keys() > kept.keys()
    assert len(json.dumps(samples)) < 2.5 * THUMBNAIL_BYTES


def test_a_file_that_has_gone_costs_only_its_thumbnail(tmp_path):
    gone = image_of(noise(0), tmp_path / "gone.png")
    (tmp_path / "gone.png").unlink()
    there = image_of(noise(1))
    run = write_run(tmp_path, [[response(0, gone), response(1, there)]])
    kept = json.loads((run / "kept_samples/1.training.json").read_text())
    assert len(kept["groups"]) == 2
    assert list(kept["thumbnails"]) == [there.digest[:12]]


def test_a_logged_question_has_a_label_for_its_image():
    parts = [
        {"type": "image", "image": Image("ab" * 16, b"", TOKENS)},
        {"type": "text", "text": "?"},
    ]
    assert labelled_content({"role": "user", "content": parts}) == "[image abababababab]?"
