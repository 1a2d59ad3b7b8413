"""Rows with images for RL, SFT and DPO, against transformers' processor."""

import json
import pickle
from contextlib import closing
from dataclasses import replace

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hybrid3d.chat.files import load_chat_format
from hybrid3d.chat.messages import images_in
from hybrid3d.config import load_config
from hybrid3d.data.feed import PromptFeed
from hybrid3d.data.prompts import messages_checksum
from hybrid3d.errors import InputError
from hybrid3d.vision import decoding
from hybrid3d.vision.decoding import picture_of
from hybrid3d.vision.pack import ImagePack
from tests import ranks, tiny
from tests.commands import command
from tests.vision import oracle
from tests.vision.formats import chat_of, data_uri, encoded, feed_of, rows_of
from tests.vision.tiny_vlm import IMAGE_TOKEN, picture

FAMILIES = "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "idefics3"
PICTURES = [picture(0, 8, 20), picture(1, 16, 12)]
URIS = list(map(data_uri, PICTURES))
PLACE = {"type": "image"}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def text(words):
    return {"type": "text", "text": words}


def seen(images):
    return [picture_of(each.image).tobytes() for each in images]


def bytes_of(pictures):
    return [each.tobytes() for each in pictures]


@pytest.fixture
def write(tmp_path):
    def write(*rows, name="rows.jsonl"):
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(list(rows)), tmp_path / name)
            return tmp_path / name
        return tiny.write_rows(tmp_path / name, rows)

    return write


MARKED = [user("a<image>b"), assistant("c"), user("<image>d")]
PARTS = [user([text("a"), PLACE, text("b")]), assistant([text("c")]), user([PLACE, text("d")])]


def their_ids(folder, messages, **options):
    row = {"prompt": messages, "images": URIS}
    return oracle.processed(folder, oracle.messages_of(row), **options)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_form_of_a_prompt_has_the_ids_of_transformers(family, vlms, write, tmp_path):
    PICTURES[0].save(tmp_path / "first.png")
    second = {"type": "image_url", "image_url": {"url": URIS[1]}}
    stored = [{"bytes": encoded(each), "path": None} for each in PICTURES]
    files = [
        write({"prompt": MARKED, "images": stored}, name="verl.parquet"),
        write({"prompt": PARTS, "images": stored}, name="trl.parquet"),
        write(
            {"prompt": MARKED, "images": ["first.png", {"image": URIS[1]}]},
            {"prompt": [*PARTS[:2], user([second, "d"])], "image": "first.png"},
        ),
    ]
    wanted = their_ids(vlms(family), MARKED)
    rows = rows_of(vlms(family), f"[{','.join(map(str, files))}]")
    assert len(rows) == 4
    for row in rows:
        assert row.ids.tolist() == wanted
        assert seen(row.images) == bytes_of(PICTURES)
    assert len(set(map(messages_checksum, rows))) == 1


def test_a_checksum_depends_on_the_picture_and_not_on_where_it_is_kept(vlms, write, tmp_path):
    path = write(*({"prompt": "<image>", "pictures": [data_uri(picture(n))]} for n in (0, 1)))
    read = []
    with closing(ImagePack(tmp_path)) as pack:
        for store in pack, None:
            rows = rows_of(vlms("gemma3"), path, "data.image_key=pictures", pack=store)
            read.append(list(map(messages_checksum, rows)))
    assert read[0] == read[1] and len(set(read[0])) == 2


@pytest.mark.parametrize("images", [{}, {"images": []}, {"images": None}])
def test_a_row_without_images_keeps_its_markers_as_text(images, vlms, write):
    (row,) = rows_of(vlms("qwen3_vl"), write({"prompt": "What is <image>?"} | images))
    assert row.messages == [user("What is <image>?")] and not row.images


def test_a_column_that_names_a_containers_image_is_only_data(vlms, write):
    path = write({"prompt": "Fix it.", "image": "python:3.11"})
    (row,) = rows_of(vlms("qwen3_vl"), path, "custom_reward_function.path=any.py")
    assert row.columns["image"] == "python:3.11"


TRUNCATED = encoded(picture(0, 64, 64), "JPEG")[:-500]
ONLY_ALPHA = PIL.Image.merge("LA", [PIL.Image.new("L", (12, 8)), picture(0).convert("L")])
BAD_ROWS = [
    ({"images": ["absent.png"]}, r"image 1 of column 'images' is missing: .*absent\.png"),
    ({"images": ["rows.jsonl"]}, "is none of PNG"),
    ({"images": ["cut.jpg"]}, r"cut\.jpg\) is a broken image: .*truncated"),
    ({"images": [data_uri(picture(0, 80, 80))]}, "80 x 80 pixels, over data.max_image_pixels"),
    ({"images": [data_uri(picture(0, 1, 300))]}, "processor refuses it: .*aspect ratio"),
    ({"images": [None]}, "must be bytes"),
    ({"pictures": ["a.png"]}, "for the pictures in 'pictures', set data.image_key=pictures"),
    ({"images": [data_uri(ONLY_ALPHA)]}, "drawn in its alpha alone"),
    ({"images": URIS}, "has 2 images, .* places for 1"),
    ({"prompt": "<image><image>", "images": URIS[:1]}, "has 1 images, .* places for 2"),
    ({"prompt": "Which?", "image": URIS[0]}, "has 1 images, .* places for 0"),
    ({"prompt": [user([PLACE])]}, "has 0 images, .* places for 1"),
    ({"prompt": "<image><|image_pad|>", "images": URIS[:1]}, "a message spells that out"),
    ({"prompt": [user("Which?") | {"images": URIS}]}, "message 1 has a field images"),
    ({"videos": ["a.mp4"]}, "does not support videos"),
    ({"prompt": "<video>", "video": "a.mp4"}, "does not support video"),
    ({"audios": ["a.wav"]}, "does not support audios"),
    ({"prompt": [user([{"type": "video_url", "video_url": "a"}])]}, "does not support video"),
    ({"prompt": [user([{"type": "input_audio"}])]}, "does not support audio"),
]


@pytest.mark.parametrize(("bad", "message"), BAD_ROWS)
def test_a_bad_row_is_named(bad, message, vlms, write, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(TRUNCATED)
    good = {"prompt": "<image>", "images": URIS[:1]}
    path = write(*[good] * 40, {"prompt": "<image>"} | bad, good)
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 41: .*{message}"):
        feed_of(vlms("qwen3_vl"), path, max_pixels=5000)


def test_a_job_that_cannot_see_images_says_why(vlms, write):
    folder = vlms("qwen3_vl")
    pair = {"chosen": "b", "rejected": "c"}
    inline = [user([{"type": "image", "image": URIS[0]}])]
    judge = f"reward_model={{enable:true,model:{{path:{folder}}}}}"
    for row in {"prompt": "<image>", "images": URIS[:1]}, {"prompt": inline}:
        path = write(row | pair)
        config = load_config([f"data.train_files={path}"])
        with pytest.raises(InputError, match=r"line 1: .*actor_rollout_ref\.model\.load_vision_t"):
            PromptFeed(config, load_chat_format(folder), 1000, ranks.ALONE)
        with pytest.raises(InputError, match=r"line 1: .*`hybrid3d rm` reads no images"):
            feed_of(folder, path, command="rm")
        with pytest.raises(InputError, match=r"line 1: .*reward model .* reads no images"):
            feed_of(folder, path, judge)
    with pytest.raises(InputError, match=r"line 1: .*'images', but data\.image_key=imgs"):
        feed_of(folder, write({"prompt": "<image>", "images": URIS[:1]}), "data.image_key=imgs")


def test_rows_that_max_samples_leaves_out_are_not_decoded(vlms, write):
    good = [{"prompt": f"<image>{n}", "images": URIS[:1]} for n in range(9)]
    settings = "data.train_max_samples=3", "data.shuffle=true"
    chosen = [row.row for row in rows_of(vlms("gemma3"), write(*good), *settings)]
    broken = [row if n in chosen else row | {"images": ["no.png"]} for n, row in enumerate(good)]
    rows = rows_of(vlms("gemma3"), write(*broken), *settings)
    assert [row.messages[0]["content"][1]["text"] for row in rows] == list(map(str, chosen))


def test_rows_keep_no_bytes_and_the_pack_has_each_picture_once(vlms, write, tmp_path):
    contents = [encoded(picture(seed, 200, 200)) for seed in range(3)]
    rows = [{"prompt": "<image>", "images": [{"bytes": contents[n % 3]}]} for n in range(12)]
    path = write(*rows, name="rows.parquet")
    with closing(ImagePack(tmp_path)) as pack:
        kept = rows_of(vlms("qwen3_vl"), path, "custom_reward_function.path=any.py", pack=pack)
        assert kept[0].columns["images"] == images_in(kept[0].messages)
        assert len(pickle.dumps(kept)) < len(contents[0]) / 4
        assert seen(row.images[0] for row in kept) == [
            picture(n % 3, 200, 200).tobytes() for n in range(12)
        ]
        (file,) = tmp_path.glob(".images-*/*")
        assert 0 < file.stat().st_size - sum(map(len, contents)) < 100
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("side", ["left", "right", "middle"])
def test_a_prompt_is_cut_only_around_its_images(side, vlms, write):
    folder = vlms("qwen3_vl")
    content = "x" * 20 + "<image>" + "y" * 60 + "<image>" + "z" * 5
    path = write({"prompt": content, "images": URIS})
    (whole,) = rows_of(folder, path)
    cut = f"data.truncation={side}"
    (row,) = rows_of(folder, path, cut, f"data.max_prompt_length={len(whole.ids) - 12}")
    assert len(row.ids) == len(whole.ids) - 12
    assert seen(row.images) == bytes_of(PICTURES)
    places = [place for each in row.images for place in each.places]
    assert places == [place for place, token in enumerate(row.ids) if token == IMAGE_TOKEN]
    with pytest.raises(InputError, match=f"line 1: .*{cut} would cut its image"):
        feed_of(folder, path, cut, "data.max_prompt_length=60")
    with pytest.raises(InputError, match=r"22 of them for images, over data\.max_prompt_length"):
        feed_of(folder, path, "data.max_prompt_length=60")


def trained_text(chat, sequence):
    return chat.decode(sequence.ids[sequence.mask], skip_special_tokens=True).split()


@pytest.mark.parametrize("family", FAMILIES)
def test_conversations_and_pairs_have_the_ids_of_transformers(family, vlms, write):
    folder = vlms(family)
    wanted = {
        answer: their_ids(folder, [*MARKED, assistant(answer)], add_generation_prompt=False)
        for answer in ("yes", "no")
    }
    yes, no = ([assistant([text(answer)])] for answer in wanted)
    conversations = [{"messages": MARKED + yes}, {"prompt": PARTS, "completion": yes}]
    pairs = [
        {"prompt": PARTS, "chosen": yes, "rejected": no},
        {"chosen": MARKED + yes, "rejected": MARKED + no},
        {"prompt": PARTS, "chosen": PARTS + yes, "rejected": PARTS + no},
    ]
    chat = load_chat_format(folder)
    for name, given, answers in ("sft", conversations, ["yes"]), ("dpo", pairs, ["yes", "no"]):
        rows = rows_of(folder, write(*(row | {"images": URIS} for row in given)), command=name)
        assert len(rows) == len(given)
        for row in rows:
            for answer, sequence in zip(answers, row.labelled[-len(answers) :], strict=True):
                assert sequence.ids.tolist() == wanted[answer]
                assert seen(sequence.images) == bytes_of(PICTURES)
                assert trained_text(chat, sequence)[-1].endswith(answer)
                assert IMAGE_TOKEN not in sequence.ids[sequence.mask]


def test_a_sequence_has_only_the_images_before_its_last_answer(vlms, write):
    thinking = [assistant(word, reasoning_content="Hm.") for word in ("c", "e")]
    messages = [MARKED[0], thinking[0], MARKED[2], thinking[1]]
    (row,) = rows_of(vlms("qwen3_5"), write({"messages": messages, "images": URIS}), command="sft")
    assert [seen(each.images) for each in row.labelled] == [bytes_of(PICTURES[:n]) for n in (1, 2)]
    with pytest.raises(ValueError, match="too many values"):  # as a loop for text alone would
        _ids, _mask = row.labelled[0]


def test_an_image_in_an_answer_is_context_or_refused(vlms, write):
    def messages(**mark):
        return [user("a"), assistant("<image>", **mark), user("b"), assistant("c")]

    folder = vlms("qwen2_5_vl")
    with pytest.raises(InputError, match="line 1: message 2 has an image"):
        feed_of(folder, write({"messages": messages(), "image": URIS[0]}), command="sft")
    path = write({"messages": messages(weight=0), "image": URIS[0]})
    (row,) = rows_of(folder, path, command="sft")
    assert seen(row.labelled[0].images) == bytes_of(PICTURES[:1])


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_a_conversation_that_is_cut_within_an_image_loses_all_of_it(family, vlms, write, caplog):
    folder = vlms(family)
    path = write({"messages": [*MARKED, assistant("e")], "images": URIS})
    ((whole,),) = (row.labelled for row in rows_of(folder, path, command="sft"))
    first, second = whole.images
    limit = f"data.max_length={second.end - 1}"
    (row,) = rows_of(folder, path, limit, "data.truncation=right", command="sft")
    ((ids, mask, images),) = row.labelled
    assert images == (first,) and (ids == IMAGE_TOKEN).sum() == first.image.tokens.total
    assert ids.tolist() == whole.ids[: second.start - 2].tolist() and mask.any()
    assert "drops whole images" in caplog.text
    limit = f"data.max_length={len(whole.ids) - first.start - 1}"
    with pytest.raises(InputError, match=r"line 1: .*left would cut its image 1"):
        feed_of(folder, path, limit, "data.truncation=left", command="sft")


def test_a_tools_reply_in_a_row_keeps_its_image(vlms, write):
    call = {"type": "function", "function": {"name": "look", "arguments": json.dumps({})}}
    reply = {"role": "tool", "content": [{"type": "image", "image": URIS[1]}, text("Here.")]}
    messages = [user("<image>"), assistant("", tool_calls=[call]), reply, assistant("Red.")]
    path = write({"messages": messages, "images": URIS[:1]})
    (row,) = rows_of(vlms("qwen3_vl"), path, command="sft")
    assert seen(row.labelled[-1].images) == bytes_of(PICTURES)


@pytest.mark.ranks
def test_check_shows_a_conversations_images_and_counts_the_broken_ones(vlms, write):
    good = {"messages": [*MARKED, assistant("e")], "images": URIS}
    path = write(good, *(good | {"images": [URIS[0], f"{name}.png"]} for name in "ab"))
    arguments = [f"model.path={vlms('qwen3_vl')}", f"data.train_files={path}"]
    status, shown = command("check", "--sft", *arguments)
    assert status == 2 and "would refuse 2 rows" in shown
    assert "line 2: image 2 of column 'images' is missing" in shown
    assert "a<|vision_start|>[10 x <|image_pad|>]<|vision_end|>b" in shown
    assert "images   2, in 1 of 1 sequences" in shown


def feed_on_two_nodes(world, folder, path):
    """The second node has another folder under the pictures' path."""
    world = replace(world, local_size=1)
    if world.rank:
        decoding.open = lambda name, mode: open(f"{name}.absent", mode)  # noqa: SIM115
    config = load_config([f"data.train_files={path}", "data.train_batch_size=1"])
    with pytest.raises(InputError) as caught:
        PromptFeed(config, chat_of(folder), 1000, world)
    return str(caught.value)


@pytest.mark.ranks
def test_a_node_that_cannot_see_the_pictures_stops_all_ranks_at_the_start(vlms, write, tmp_path):
    PICTURES[0].save(tmp_path / "a.png")
    path = write({"prompt": "<image>", "image": "a.png"})
    for problem in ranks.run(2, feed_on_two_nodes, vlms("gemma3"), path):
        assert problem.startswith(f"rank 1: {tmp_path / 'a.png'}: No such file")
