"""What SFT makes of rows as public data sets have them, under real templates."""

import json
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hybrid3d.chat.format import ChatFormat
from hybrid3d.config.schema import Data
from hybrid3d.data.conversations import load_conversations
from hybrid3d.errors import InputError
from tests import tiny
from tests.chat import real
from tests.chat.real import call, tool

HI = {"role": "user", "content": "hi"}
YO = {"role": "assistant", "content": "yo"}
OK = {"role": "tool", "content": "ok"}
TOOLS = [tool("note", text={"type": "string"})]
NOTE = call("note", {"text": "a"})
HERMES = '<tool_call>\n{"name": "note", "arguments": {"text": "a"}}\n</tool_call><|im_end|>'


def calling(*calls, **more):
    return {"role": "assistant", "content": None, "tool_calls": list(calls)} | more


@pytest.fixture
def trained(tmp_path):
    """trained(template, *messages, **columns) is the text of each run of trained tokens."""

    def trained(name, *messages, **columns):
        row = ({"messages": list(messages)} if messages else {}) | columns
        return real.trained_texts(real.chat_for(name), tmp_path, row)

    return trained


def test_glms_turn_ends_with_the_next_roles_token(trained):
    assert trained("glm4moe", HI, YO) == ["\n<think></think>\nyo<|user|>"]
    for following in [], [OK, YO], [HI, YO]:
        assert trained("glm4moe", HI, calling(NOTE), *following)[0].endswith("><|observation|>")


@pytest.mark.parametrize(
    "mark",
    [
        *[{"weight": 0}, {"weight": 0.0}, {"loss_mask": 0}, {"step_loss_mask": "0"}],
        *[{"train": False}, {"training": False}, {"trainable": False}, {"loss": False}],
        {"masked": True},
    ],
    ids=str,
)
def test_a_marked_message_is_context_only(mark, trained):
    assert trained("qwen2_5", HI, YO | {"content": "no"} | mark, HI, YO) == ["yo<|im_end|>"]


def test_marks_are_also_read_from_a_column_and_from_parquet(trained, tmp_path):
    messages = [HI, YO | {"content": "no"}, HI, YO]
    for marks in [0, 0, 0, 1], [False, True], "[0, 1]":
        assert trained("qwen2_5", *messages, loss_mask=marks) == ["yo<|im_end|>"]
    for column in {"mask": [0, 1]}, {"train": False}, {"label": False}, {"weights": [1, 1, 1]}:
        with pytest.raises(InputError, match=f"line 1: .*{next(iter(column))}"):
            trained("qwen2_5", *messages, **column)
    messages[1] |= {"weight": 0}  # The other messages get a null.
    pq.write_table(pa.Table.from_pylist([{"messages": messages}]), path := tmp_path / "a.parquet")
    (row,) = load_conversations([str(path)], -1, Data(), chat := real.chat_for("qwen2_5"), 10**6)
    assert [chat.text(turn) for _, turn in real.trained_runs(row)] == ["yo"]


def test_trls_rows_train_only_their_completion(trained):
    earlier = [HI, YO | {"content": "no"}, HI]
    assert trained("qwen2_5", prompt=earlier, completion=[YO]) == ["yo<|im_end|>"]
    assert trained("qwen2_5", prompt="hi", completion="yo") == ["yo<|im_end|>"]
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    assert trained("qwen3", prompt=[HI], completion=[YO], **options) == ["yo<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "shown"),
    [("deepseekv3", '```json\n{"text":"a"}\n```'), ("qwen2_5", '"arguments": {"text": "a"}}')],
)
def test_arguments_reach_each_template_in_the_form_that_it_expects(name, shown, trained):
    assert shown in trained(name, HI, calling(call("note", '{"text":"a"}')), OK, YO)[0]


@pytest.mark.parametrize(
    "message",
    [
        *(YO | {field: "hm"} for field in ("thinking", "reasoning", "reasoning_content")),
        YO | {"content": "<think>hm</think>yo"},
        YO | {"content": "<think>hm</think>yo", "reasoning": "hm"},
        YO | {"content": [{"type": "thinking", "thinking": [{"text": "hm"}]}, "yo"]},
        YO | {"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "yo"}]},
    ],
)
def test_reasoning_is_trained_wherever_a_row_has_it(message, trained):
    assert trained("qwen3", HI, message) == ["<think>\nhm\n</think>\n\nyo<|im_end|>"]


@pytest.mark.parametrize(
    "message", [YO | {"reasoning": "hm"}, YO | {"content": "<think>\nhm\n</think>\n\nyo"}]
)
def test_reasoning_is_written_as_each_template_takes_it(message, trained):
    channels = (
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>"
    )
    assert trained("gptoss", HI, message) == [f"{channels}yo<|return|>"]
    assert trained("olmo3_think", HI, message) == ["\nhm\n</think>\n\nyo<eos>"]
    assert trained("mistral_medium_3_5", HI, message) == ["[THINK]hm[/THINK]yo<eos>"]


@pytest.mark.parametrize(
    "fields",
    [
        {"function_call": {"name": "note", "arguments": '{"text": "a"}'}},
        {"function_call": json.dumps(NOTE["function"])},
        {"tool_calls": json.dumps([NOTE])},
        {"tool_calls": [{"function": {"name": "note"}, "arguments": {"text": "a"}}]},
        {"tool_calls": [{"name": "note", "parameters": {"text": "a"}}]},
    ],
)
def test_a_call_is_trained_wherever_a_row_has_it(fields, trained):
    reply = {"role": "function", "name": "note", "content": "ok"}
    turns = trained("qwen2_5", HI, {"role": "assistant"} | fields, reply, YO)
    assert turns == [HERMES, "yo<|im_end|>"]


@pytest.mark.parametrize("in_one_message", [True, False])
def test_ids_are_fitted_to_the_template_and_replies_follow_their_calls(in_one_message, tmp_path):
    ids = "call_0a1b2c3d4e5f", "call_0a1b2c3d4e60"
    calls = [call("note", {"text": "a"}, each) for each in ids]
    turns = [calling(*calls)] if in_one_message else list(map(calling, calls))
    replies = [OK | {"tool_call_id": each, "content": each[-1]} for each in reversed(ids)]
    chat = real.chat_for("mistral_nemo")
    (row,) = real.load(chat, tmp_path, {"messages": [HI, *turns, *replies, YO], "tools": TOOLS})
    text = chat.decode(row.labelled[0].ids)
    first, second = re.findall(r'"id": "([A-Za-z0-9]{9})"', text)
    answered = re.findall(r'"content": (.), "call_id": "(\w+)"', text)
    assert first != second and answered == [("f", first), ("0", second)]


@pytest.mark.parametrize(
    ("name", "message", "cause"),
    [
        ("qwen2_5", YO | {"thinking": "yo"}, "leaves out the reasoning of message 2"),
        ("deepseekv3", YO | {"content": "<think>hm</think>yo"}, "the reasoning of message 2"),
        ("llama3_2", calling(NOTE, content="a"), "leaves out the content of message 2"),
        ("llama3_2", calling(NOTE, NOTE), "only supports single tool-calls"),
        ("gptoss", calling(NOTE, NOTE), "leaves out call 2 of message 2"),
        ("smollm2", calling(NOTE), "leaves out the tool calls of message 2"),
        ("qwen3_coder", calling(call("note", {"text": 5})), "a tool would get .*'5'"),
        ("qwen3", calling(call("note", "{oops")), "arguments of call 1 of message 2"),
        ("qwen3", calling({"name": "note", "text": "a"}), "has 'text' but no arguments"),
        ("qwen3", calling({"arguments": {}}), "message 2: tool_calls must hold calls"),
        ("qwen3", YO | {"thinking": "a", "reasoning": "b"}, "thinking and reasoning differ"),
        ("qwen3", YO | {"reasoning": "a</think>b"}, "which would end it"),
        ("qwen3", YO | {"reasoning_details": [{"text": "a"}]}, "is in reasoning_details"),
        ("qwen3", YO | {"function_calls": "note()"}, "leaves out the function_calls"),
        ("qwen3", YO | {"content": "a<|im_end|>b"}, r"has <\|im_end\|> in its text"),
        ("qwen3", YO | {"weight": 0.5}, "message 2: weight must be 0 or 1"),
        ("qwen3", YO | {"weight": 0}, "each of the assistant's messages is marked"),
        ("qwen3", YO | {"train_detail": [{"begin_offset": 0}]}, "has train_detail"),
        ("qwen3", YO | {"content": [{"type": "text", "text": "a", "train": False}]}, "its parts"),
    ],
)
def test_a_part_that_would_vanish_or_change_is_named(name, message, cause, trained):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        trained(name, HI, message, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "messages", "notice"),
    [
        ("qwen3", [HI, YO | {"plan": "a"}], "does not read it.: the field plan"),
        ("gptoss", [HI, YO | {"channel": "analysis"}], "does not read it.: the field channel"),
        ("qwen2_5", [YO, HI, YO], "that opens a conversation is context only"),
        ("qwen3", [HI, YO] * 5, "becomes 5 or more sequences"),
        ("qwen2", [HI, {"role": "gpt", "content": "a"}, HI, YO], "role 'gpt' are not trained"),
        ("qwen3", [HI | {"weight": 1}, YO], "a user's message is marked as trained"),
        ("gemma3", [HI, YO, OK, YO], "their replies are a user's message"),
        ("deepseekv3", [HI, YO], "opens a thought when the model generates"),
        ("qwen3_6", [HI, YO], "enable_thinking=false"),
        ("qwen3_5_nothink", [HI, YO | {"thinking": "hm"}], "enable_thinking=true"),
    ],
)
def test_what_is_trained_otherwise_than_a_row_suggests_gets_a_notice(
    name, messages, notice, trained, caplog
):
    assert "yo" in trained(name, *messages)[-1] and re.search(notice, caplog.text)


def test_a_template_with_one_mode_gets_no_notice_of_another(trained, caplog):
    assert trained("qwen3_thinking_2507", HI, YO) and not caplog.text


def test_a_call_that_is_text_in_another_format_gets_a_notice(trained, caplog):
    trained("qwen2_5", HI, turn := YO | {"content": HERMES.removesuffix("<|im_end|>")}, tools=TOOLS)
    assert not caplog.text
    trained("qwen3_coder", HI, turn, tools=TOOLS)
    assert "cannot be read as qwen3_coder" in caplog.text


@pytest.mark.parametrize("name", ["qwen2_5", "gptoss", "mistral_nemo"])
def test_roles_replies_and_tools_are_read_as_other_apis_write_them(name, tmp_path):
    chat, bare = real.chat_for(name), {"type": "function"} | TOOLS[0]["function"]
    reply = {"role": "ipython", "content": [{"text": "Zq1", "likes": 2}]}
    messages = [{"role": "developer", "content": "Zq0"}, HI, calling(NOTE), reply, YO]
    (row,) = real.load(chat, tmp_path, {"messages": messages, "tools": [json.dumps(bare)]})
    text = chat.decode(row.labelled[-1].ids)
    assert all(part in text for part in ("Zq0", "Zq1", "likes", "A tool."))


def test_a_row_in_the_standard_form_keeps_the_messages_that_a_checkpoints_checksum_covers(tmp_path):
    messages = [HI, calling(NOTE, reasoning_content=""), OK, YO | {"tool_calls": [], "weight": 1}]
    (row,) = real.load(real.chat_for("llama3_2"), tmp_path, {"messages": messages})
    assert row.messages == messages


def test_the_eos_is_trained_under_a_template_that_writes_no_stop_token(tmp_path, caplog):
    tokenizer = real.tokenizer_for("qwen2")
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_", "<|not_a_token_")
    texts = real.trained_texts(ChatFormat(tokenizer), tmp_path, {"messages": [HI, YO, HI, YO]})
    assert texts == ["yo<eos>"] * 2 and "no stop token" in caplog.text


def test_a_rewrite_of_a_turn_before_the_last_one_also_begins_a_sequence(tmp_path):
    tokenizer = real.tokenizer_for(
        "qwen3"
    )  # Without an empty thought, the last turn shows no change.
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "loop.last or (not loop.last and", "("
    )
    chat, messages = ChatFormat(tokenizer), [HI, calling(NOTE, reasoning="hm"), OK, YO, HI, YO]
    (row,) = real.load(chat, tmp_path, {"messages": messages})
    assert ["hm" in chat.decode(each.ids) for each in row.labelled] == [True, False]
    assert len(real.trained_runs(row)) == 3


@pytest.mark.parametrize(("name", "sequences"), [("qwen2_5", 1), ("qwen3", 4), ("gptoss", 4)])
def test_loading_renders_text_in_proportion_to_the_sequences_that_result(name, sequences, tmp_path):
    def rendered_per_character(rounds):
        chat, sizes = ChatFormat(real.tokenizer_for(name)), []
        apply = chat.tokenizer.apply_chat_template

        def counting(*arguments, **options):
            sizes.append(len(text := apply(*arguments, **options)))
            return text

        chat.tokenizer.apply_chat_template = counting
        thought = {} if name == "qwen2_5" else {"reasoning": "hm"}
        task = [HI, *[calling(NOTE, **thought), OK] * rounds, YO | thought]
        (row,) = real.load(chat, tmp_path, {"messages": task * 4, "tools": TOOLS})
        assert len(row.labelled) == sequences
        return sum(sizes) / sum(len(chat.decode(each.ids)) for each in row.labelled)

    assert rendered_per_character(100) < 1.5 * rendered_per_character(25)


def test_check_shows_the_trained_tokens_and_counts_the_rows_that_would_be_refused(models, tmp_path):
    folder = models("glm4_moe", vocab_size=1000)
    (tokenizer := real.tokenizer_for("glm4moe")).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"eos_token_id": None})
    )
    good = {"messages": [HI, YO]}
    bad = [{"messages": [HI]}, {"messages": [HI, YO | {"weight": 2}]}, {"messages": [HI]}]

    def check(rows):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        settings = f"model.path={folder}", f"data.train_files={path}", f"data.val_files={path}"
        command = [sys.executable, "-m", "hybrid3d", "check", "--sft", *settings]
        return subprocess.run(command, capture_output=True, text=True)

    done = check([good, good])
    count = 2 * len(tokenizer.encode("\n<think></think>\nyo<|user|>"))
    assert done.returncode == 0 and f" {count} of " in done.stdout
    assert re.search(r"<\|assistant\|>⟦\s+<think></think>\s+yo<\|user\|>⟧", done.stdout)
    assert "2 of 2 validation rows are also training rows" in done.stdout
    done = check([good, *bad])
    assert done.returncode == 2 and "would refuse 6 rows; the first is" in done.stderr
    assert re.search(r"refused +4 like .*line 2: .*\nrefused +2 like .*line 3: ", done.stdout)
