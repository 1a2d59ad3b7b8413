"""Images in prompts, tools' replies, environments and verl's loops, with scripted turns."""

import json
import sys

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.agents.assembly import assemble, outputs_of
from hybrid3d.agents.environments.openenv_text import tool_reply
from hybrid3d.batch.segments import split
from hybrid3d.batch.trajectory import EpisodeFacts, Status, Trajectory
from hybrid3d.batch.turn import SamplingParams, Tokens, Turn
from hybrid3d.data.prompts import Prompt
from hybrid3d.rewards.arguments import content_of
from hybrid3d.vision.decoding import digest_of, picture_of
from hybrid3d.vision.image import Image, ImageTokens, PlacedImage
from tests import tiny
from tests.agents import scripted
from tests.agents.scripted import ROLLOUT, call, replies, stage
from tests.vision.episodes import (
    LOOK,
    LOOPS,
    USER,
    assert_as_transformers,
    number_of,
    row_with,
    sequences,
    shown,
    user,
)
from tests.vision.formats import chat_of
from tests.vision.tiny_vlm import IMAGE_TOKEN
from tests.vision.user.screens import as_base64, name, png, screen

TOOL_AGENT = f"{ROLLOUT}.agent.default_agent_loop=tool_agent"
VIEWER = f"{ROLLOUT}.agent.environment={USER / 'seeing_agents.py'}:Viewer"
LONG = "data.max_response_length=2000"
TOWER_KEY = "actor_rollout_ref.model.load_vision_tower"


def said(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def qwen(vlms, tmp_path_factory):
    """Qwen2.5-VL's template can number the images, and describes no tools."""
    chat = chat_of(vlms("qwen2_5_vl"), template_options={"add_vision_id": True})
    flip = f"{ROLLOUT}.multi_turn.tool_config_path={USER / 'tools.yaml'}"
    settings = [LOOK, flip, LOOPS, TOOL_AGENT, LONG, f"{ROLLOUT}.agent.on_failure=zero"]
    settings.append(f"{ROLLOUT}.multi_turn.max_tool_response_length=70")
    settings.append("data.apply_chat_template_kwargs.add_vision_id=true")
    with stage(tmp_path_factory.mktemp("qwen"), *settings, chat=chat) as found:
        yield found


def test_each_form_of_a_reply_is_shown_as_transformers_shows_it(qwen, vlms, tmp_path):
    path = str(tmp_path / "shot.png")
    calls = [
        (call("look", n=1), [1, name(1)]),
        (call("look", n=2, form="two"), [2, 3, name(2) + name(3)]),
        (call("look", n=4, form="bare"), [4]),
        (call("look", n=5, form="parts"), [name(5), 5]),
        (call("look", n=6, form="file", text=path), [6]),
        (call("look", n=7, form="file", text=path), [7]),
        (call("look", n=0, form="listing"), ['[{"type": "image", "url": "cat.png"}]']),
    ]
    script = [text for text, _ in calls]
    (episode,) = qwen.play([row_with(0)], [script])
    messages = [user(0, "?")]
    for text, parts in calls:
        messages += [said(text), user(*parts, role="tool")]
    last = qwen.turns[-1]
    folder = vlms("qwen2_5_vl")
    assert_as_transformers(folder, last.prompt_ids, last.images, messages, add_vision_id=True)
    (sequence,) = sequences(episode)
    assert sequence.images == last.images and shown(episode.images) == [1, 2, 3, 4, 5, 6, 7]
    assert episode.extra_fields["tool_rewards"][2] == 0.5
    reply = episode.extra_fields["response_messages"][1]
    assert reply["content"][0]["image"] == episode.images[0].image


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "idefics3"])
def test_parallel_replies_are_shown_as_each_familys_processor_shows_them(family, vlms, tmp_path):
    text = call("look", n=1, form="bare") + call("look", n=2, form="bare")
    space = " " if family == "idefics3" else ""  # Its template writes one before an answer.
    with stage(tmp_path, LOOK, TOOL_AGENT, chat=chat_of(vlms(family))) as found:
        (episode,) = found.play([row_with(0)], [[space + text]])
        tools = list(found.runner.toolbox.schemas.values())
    answers = [user(1, role="tool"), user(2, role="tool")]
    if family == "gemma3":  # Its template has no role for tools.
        between = "\n</tool_response>\n<tool_response>\n"
        answers = [user("<tool_response>\n", 1, between, 2, "\n</tool_response>")]
    messages = [user(0, "?"), said(text), *answers]
    last = found.turns[-1]
    ids = last.prompt_ids.tolist()
    images = last.images
    assert_as_transformers(vlms(family), ids, images, messages, tools=tools)
    assert sequences(episode)[0].images == images


def test_a_tool_sees_the_images_of_its_episode(qwen):
    (episode,) = qwen.play([row_with(0)], [[call("flip")]])
    (flipped,) = episode.images
    wanted = screen(0).transpose(PIL.Image.FLIP_LEFT_RIGHT)
    assert picture_of(flipped.image).tobytes() == wanted.tobytes()


def test_an_image_token_that_was_sampled_or_is_in_a_reply_is_no_image(qwen):
    pad = "<|image_pad|>"
    turn = [IMAGE_TOKEN, *qwen.spelt_out(call("look", n=1, text=pad))]
    (episode,) = qwen.play([row_with(0)], [[turn]])
    (image,) = episode.images
    ids = np.concatenate([episode.prompt.ids, episode.tokens.ids])
    found = np.flatnonzero(ids == IMAGE_TOKEN).tolist()
    assert found == [*episode.prompt.images[0].places, len(episode.prompt.ids), *image.places]
    assert f"<|vision_end|>{pad}" in replies(qwen, episode)


def test_only_text_is_cut_and_a_reply_whose_image_does_not_fit_ends_the_episode(qwen):
    text = call("look", n=2, form="parts", text="x" * 60)
    limits = range(len(text) + 2, len(text) + 150, 7)
    episodes = qwen.play(
        [row_with(0, max_response_length=limit) for limit in limits], [[text]] * len(limits)
    )
    kinds = set()
    for limit, episode in zip(limits, episodes, strict=True):
        (sequence,) = sequences(episode)
        tokens = int((episode.tokens.ids == IMAGE_TOKEN).sum())
        assert episode.length <= limit
        assert tokens == sum(each.image.tokens.total for each in episode.images)
        if not tokens:
            assert episode.status is Status.TRUNCATED and episode.tokens.mask.all()
        kinds.add((len(sequence.images), "truncated" in replies(qwen, episode)))
    assert kinds == {(1, False), (2, True), (2, False)}


def test_a_broken_image_fails_only_its_episode_and_other_media_are_refused_by_name(qwen):
    forms = "broken", "lazy", "missing", "video", "audio", "bare"
    scripts = [[call("look", n=1, form=form)] for form in forms]
    broken, lazy, missing, video, audio, good = qwen.play([row_with(0)] * len(forms), scripts)
    for episode, cause in (
        (broken, "a broken image"),
        (lazy, "a broken image"),
        (missing, "missing"),
    ):
        assert f"an image from the tool look is {cause}" in episode.episode.failure
        assert not episode.episode.fatal
    assert "does not support video" in replies(qwen, video)
    assert "does not support audio" in replies(qwen, audio)
    assert video.episode.events["tool_errors"] == 1 and shown(good.images) == [1]


def test_the_limit_on_a_replys_characters_leaves_its_image_whole(qwen):
    (episode,) = qwen.play([row_with(0)], [[call("look", n=1, form="parts", text="y" * 80)]])
    assert f"<|vision_end|>{'y' * 35}...(truncated)...{'y' * 35}<" in replies(qwen, episode)
    assert shown(episode.images) == [1]


def test_a_failed_episode_that_scores_zero_keeps_the_images_of_its_turns(qwen):
    (episode,) = qwen.play([row_with(0)], [[call("look", n=1), call("look", n=2, form="broken")]])
    assert episode.failed and shown(split(episode)[0].images) == [0, 1]


def test_without_a_tower_a_tools_image_ends_the_run_and_names_the_key(tmp_path):
    with stage(tmp_path, LOOK, TOOL_AGENT, family="qwen2_5") as found:
        (episode,) = found.play([tiny.row("?")], [[call("look", n=1)]])
    assert episode.episode.fatal and TOWER_KEY in episode.episode.failure


def test_the_image_of_an_mcp_tool_keeps_its_place_and_audio_is_named(vlms, tmp_path):
    server = {"command": sys.executable, "args": [str(scripted.USER / "mcp_files_server.py")]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"files": server}}))
    mcp = f"{ROLLOUT}.multi_turn.mcp_config_path={tmp_path / 'mcp.json'}"
    text = call("show", data=as_base64(1))
    folder = vlms("qwen2_5_vl")
    with stage(tmp_path, mcp, TOOL_AGENT, LONG, chat=chat_of(folder)) as found:
        (broken,) = found.play([tiny.row("?")], [[call("show", data="AAAA")]])
        found.play([tiny.row("?")], [[text]])
    reply = user("Found:", 1, "[audio: left out, because it is not text]", role="tool")
    last = found.turns[-1]
    assert_as_transformers(folder, last.prompt_ids, last.images, [user("?"), said(text), reply])
    assert "an image from the tool show is none of PNG" in broken.episode.failure


def test_an_openenv_tools_image_is_left_out_only_for_a_text_model():
    image = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
    reply = tool_reply({"content": [{"type": "text", "text": "a"}, image]}, 1.0)
    assert (reply.text, reply.images) == ("a", [{"type": "image", "data": "AAAA"}])
    assert reply.as_text[:2] == ("a\n[left out: not text]", 1.0)


def test_an_environment_shows_and_is_given_pictures(vlms, tmp_path):
    folder = vlms("qwen2_5_vl")
    openings = {
        "picture": [user(0, "?", 1)],
        "parts": [user(0, "?", 1, "Go.")],
        "messages": [user(0, "?"), said("a"), user(1)],
    }
    with stage(tmp_path, VIEWER, chat=chat_of(folder)) as found:
        for form, opening in openings.items():
            (episode,) = found.play([row_with(0, form=form)], [[call("scroll")]])
            messages = [*opening, said(call("scroll")), user("Now:", 2, role="tool")]
            last = found.turns[-1]
            assert_as_transformers(folder, last.prompt_ids, last.images, messages)
            assert (shown(episode.prompt.images), shown(episode.images)) == ([0, 1], [2])
            for_the_reward = content_of(episode, {"images"}).images
            assert list(map(number_of, for_the_reward)) == [1, 2]
            assert episode.episode.score["sizes"] == "[(12, 8)]"
            assert episode.episode.score["seen"] == "[(12, 8), (8, 20), (16, 12)]"
        (broken,) = found.play([row_with(0, form="broken")], [[]])
    assert "reset: an image in message 1 is none of PNG" in broken.episode.failure


@pytest.mark.parametrize("how", ["verl", "processor", "unaware"])
def test_a_loop_for_verl_samples_and_trains_with_its_images(how, qwen):
    first = [IMAGE_TOKEN, *qwen.spelt_out("a")]
    sha_of_the_row = digest_of(png(0), ())
    (episode,) = qwen.play([row_with(0, agent_name="seeing", how=how)], [[first]])
    (sequence,) = sequences(episode)
    assert [shown(turn.images) for turn in qwen.turns] == [[0], [0, 5]]
    assert sequence.images == qwen.turns[-1].images
    assert sequence.images[0].image.digest == sha_of_the_row, "it was not encoded again"
    ids = qwen.turns[-1].prompt_ids
    unplaced = set(np.flatnonzero(ids == IMAGE_TOKEN)) - {
        place for each in sequence.images for place in each.places
    }
    assert unplaced == {len(episode.prompt.ids)}


def test_equal_ids_with_other_pictures_are_other_sequences(qwen):
    (episode,) = qwen.play([row_with(0, agent_name="comparing", how="")], [["same", "same"]])
    first, second = sequences(episode)
    assert first.prompt_ids.tolist() == second.prompt_ids.tolist()
    assert [shown(x.images) for x in (episode.prompt, first, second)] == [[3], [3], [6]]
    assert first.images[0].starts == second.images[0].starts


@pytest.mark.parametrize(
    ("loop", "how", "cause"),
    [
        ("seeing", "too few", "and its images need"),
        ("seeing", "video", "does not support generate's video_data"),
        ("comparing", "no image_data", "have stood for different images"),
        ("comparing", "unnamed", "name its own in multi_modal_data"),
        ("comparing", "wrong", "was not sampled after the ids and images before it"),
    ],
)
def test_a_loop_that_leaves_its_images_in_doubt_fails(loop, how, cause, qwen):
    (episode,) = qwen.play([row_with(0, agent_name=loop, how=how)], [[]])
    assert cause in episode.episode.failure


IMAGES = [Image(digest, b"", ImageTokens("", 1, (1, 2))) for digest in "ab"]
STEP = st.tuples(st.integers(0, 6), st.sampled_from([None, *IMAGES]), st.integers(0, 1))


@given(st.lists(STEP, min_size=1, max_size=7))
def test_any_tree_of_turns_trains_each_token_after_its_own_images(steps):
    turns = []
    for parent, image, token in steps:
        start, images = [5], ()
        if parent < len(turns):
            start, images = turns[parent].all_ids.tolist(), turns[parent].images
        if image:
            images += (PlacedImage(image, (len(start),)),)
            start += [1, 1]
        ids = np.array([token], np.int32)
        log_prob = np.float32([-sum(ord(x.image.digest) * x.start for x in images) - token])
        tokens = Tokens(ids, ids >= 0, log_prob, 0 * ids)
        turns.append(Turn(np.int32([*start, 6]), SamplingParams(99, 0), tokens, images=images))
    whole = Trajectory(Prompt("", [], "", "", {}, np.int32([5])), 0, SamplingParams(99, 0))
    segments, tree = assemble(whole, outputs_of(turns), turns, 999)
    whole.episode = EpisodeFacts(0, {}, {}, segments, tree=tree)
    found = []
    for prompt, tokens, _, images in split(whole):
        for place in np.flatnonzero(tokens.mask):
            ids = [*prompt.tolist(), *tokens.ids[: place + 1].tolist()]
            before = [(x.image.digest, x.start) for x in images if x.start < len(ids)]
            found.append((ids, before, tokens.log_probs[place]))
    wanted = [
        (t.all_ids.tolist(), [(x.image.digest, x.start) for x in t.images], t.tokens.log_probs[0])
        for t in turns
    ]
    assert sorted(found) == sorted(wanted)
