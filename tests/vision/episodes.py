"""What the tests of episodes with images share."""

from pathlib import Path

from hybrid3d.batch.segments import split
from hybrid3d.vision.decoding import picture_of
from tests import tiny
from tests.agents.scripted import ROLLOUT
from tests.vision import oracle
from tests.vision.user.screens import screen, uri

USER = Path(__file__).parent / "user"
LOOK = f"{ROLLOUT}.multi_turn.function_tool_path={USER / 'seeing_tools.py'}"
LOOPS = f"{ROLLOUT}.agent.agent_loop_config_path={USER / 'loops.yaml'}"


def row_with(number, text="?", **columns):
    return tiny.row(f"<image>{text}", images=[uri(number)], **columns)


def number_of(image):
    """Which of the first screens a handle stands for."""
    picture = picture_of(image)
    return next((n for n in range(20) if screen(n).tobytes() == picture.tobytes()), None)


def shown(images):
    return [number_of(each.image) for each in images]


def user(*parts, role="user"):
    """A message for transformers, in which a number is that screen."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": screen(x)}
        for x in parts
    ]
    return {"role": role, "content": content}


def assert_as_transformers(folder, ids, images, messages, **options):
    """The ids are the processor's, and the images lie on its image tokens, in their order."""
    wanted, _ = oracle.processed(folder, messages, **options)
    assert list(ids) == wanted
    places = [place for each in images for place in each.places]
    assert places == [place for place, token in enumerate(wanted) if token == oracle.IMAGE_TOKEN]
    contents = (each["content"] for each in messages if isinstance(each["content"], list))
    pictures = [part["image"] for parts in contents for part in parts if "image" in part]
    assert [picture_of(each.image).tobytes() for each in images] == [x.tobytes() for x in pictures]


def sequences(episode):
    assert not episode.failed, episode.episode.failure
    return split(episode)
