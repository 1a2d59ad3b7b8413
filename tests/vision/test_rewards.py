"""What a reward sees of a row's images and of an episode's."""

import json
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from hybrid3d.batch.trajectory import EpisodeFacts, Segment, Status, Trajectory
from hybrid3d.commands.rescore.dumps import Dumped
from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.monitor.images import describe_image
from hybrid3d.rewards.model import RewardModel
from hybrid3d.rewards.pool import RewardPool
from hybrid3d.rewards.scoring import Scorer
from hybrid3d.vision.image import PlacedImage
from hybrid3d.vision.sources import read_image
from tests import ranks, tiny
from tests.vision.formats import processor_of, rows_of
from tests.vision.tiny_vlm import picture

REWARDS = """
import json


def named(images, prompt, row, extra_info):
    plain = json.dumps([prompt[0]["content"], row["image"], extra_info["response_messages"]])
    return {"score": 0, "widths": str([each.width for each in images]), "plain": plain}


def column(completions, prompts, log_extra, **kwargs):
    json.dumps([prompts, completions])
    log_extra("widths", [each.width for each in kwargs["image"]])
    return [0] * len(completions)
"""


@pytest.fixture
def episode(vlms, tmp_path):
    """Its pictures are told apart by their widths, and its second segment repeats two of them."""
    folder = vlms("gemma3")
    picture(0, 10).save(tmp_path / "a.png")
    row = {"prompt": [{"role": "user", "content": "<image>"}], "image": "a.png"}
    path = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    (prompt,) = rows_of(folder, path, "custom_reward_function.path=any.py")
    own = prompt.images[0].image
    opening, reply, later = (
        read_image("", picture(0, n), processor_of(folder)) for n in (11, 12, 13)
    )

    made = tiny.trajectory(0, np.ones(20, np.int32), [1] * 60, text="", status=Status.COMPLETED)
    in_prompt = PlacedImage(own, (2,)), PlacedImage(opening, (10,))
    made.prompt = prompt._replace(ids=made.prompt.ids, images=in_prompt, agent="mine")
    made.episode = EpisodeFacts(4, {}, segments=[Segment(1, 20, 20, 20)])
    starts = {25: reply, 42: own, 50: reply, 62: later, 70: reply}
    made.images = tuple(PlacedImage(image, (start,)) for start, image in starts.items())
    shown = {"role": "tool", "content": [{"type": "image", "image": reply}]}
    made.extra_fields = {"response_messages": [shown]}
    return made


def test_a_function_gets_pictures_in_their_order_and_the_rest_as_plain_data(episode, tmp_path):
    (path := tmp_path / "reward.py").write_text(REWARDS)
    listed = [f"reward.functions.{name}.path={path}" for name in ("named", "column")]
    config = load_config(["reward.num_workers=1", "reward.retries=0", *listed])
    with closing(RewardPool(config, 1)) as pool:
        scorer = Scorer(config, pool, None, lambda _: None, ranks.ALONE)
        scorer.begin([episode])
        scorer.finish([episode])
    details = episode.reward.details
    assert details["named/widths"] == "[10, 11, 12, 13, 12]"
    assert details["column/widths"] == 10
    file = str(tmp_path / "a.png")
    reply = {"role": "tool", "content": [{"type": "image", "image": None}]}
    assert json.loads(details["named/plain"]) == [[{"type": "image", "image": file}], file, [reply]]


def test_a_reward_model_refuses_an_episode_that_was_given_an_image(episode):
    of_text = episode.prompt._replace(messages=[{"role": "user", "content": "?"}])
    model = SimpleNamespace(max_positions=100, text_config={})
    engine = SimpleNamespace(world=ranks.ALONE, role=SimpleNamespace(model=model))
    for seen in (
        Trajectory(of_text, 0),
        Trajectory(of_text._replace(images=()), 0, images=episode.images),
    ):
        with pytest.raises(InputError, match=r"line 1: .*reward model .* reads no images"):
            RewardModel(engine, None, None).score([seen])


def test_rescore_knows_when_a_dump_has_more_images_than_its_row(episode):
    own, opening = map(describe_image, episode.prompt.images)
    assert not Dumped("", [{"images": [own]}, {}]).has_other_images(episode.prompt)
    assert Dumped("", [{"images": [own]}, {"images": [opening]}]).has_other_images(episode.prompt)
