"""Reading calls and reasoning from what a model wrote, beside vLLM's parsers."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.chat.calls import FORMATS, looks_like_a_call
from hybrid3d.chat.format import AUTO, ChatFormat
from hybrid3d.chat.reading import THINK, read_turn
from hybrid3d.config.contradictions import TOOL_CALL_FORMATS
from hybrid3d.errors import InputError
from tests.chat import real
from tests.chat.real import call, tool

# A template that writes each format, and vLLM's parser for it.
WRITERS = {
    "hermes": ("qwen2_5", "hermes"),
    "qwen3_coder": ("qwen3_coder", "qwen3_coder"),
    "glm": ("glm4moe", "glm45"),
    "gpt-oss": ("gptoss", None),  # vLLM reads it from ids, and only those of gpt-oss's vocabulary.
    "mistral": ("mistral_nemo", "mistral"),
    "deepseek_v3": ("deepseekv3_v4", "deepseek_v3"),
    "deepseek_v31": ("deepseekv3_v5", "deepseek_v31"),
    "kimi": ("kimi_k2", "kimi_k2"),
    "olmo3": ("olmo3_instruct", "olmo3"),
    "llama3_json": ("llama3_2", "llama3_json"),
}
MARKERS = (
    "</tool_call> <tool_call> </parameter> </arg_value> [TOOL_CALLS] </function_calls> </think> "
    "``` <｜tool▁call▁end｜> <|tool_call_end|> <|end|> ), {"
)
NOTE = [tool("note", text={"type": "string"}, count={"type": "integer"})]


def written(name, folder, *calls, tools=NOTE):
    """The chat format of a template, and the turn that the template makes of these calls."""
    chat = real.chat_for(name)
    answer = {"role": "assistant", "content": "", "tool_calls": list(calls)}
    row = {"messages": [{"role": "user", "content": "hi"}, answer], "tools": tools}
    (loaded,) = real.load(chat, folder, row)
    ((_, turn),) = real.trained_runs(loaded)
    return chat, chat.text(turn)


def read(text, call_format, tools=NOTE, context="", reasons=True):
    return read_turn(
        text, context, FORMATS[call_format], THINK._replace(may_be_unopened=reasons), tools
    )


def arguments(parsed):
    return [each["function"]["arguments"] for each in parsed.calls]


def by_vllm(parser, tokenizer, text):
    """The arguments of the calls that vLLM finds, or None if it fails."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    request = ChatCompletionRequest(messages=[], tools=NOTE, tool_choice="auto")
    found = ToolParserManager.get_tool_parser(parser)(tokenizer, request.tools)
    try:
        calls = found.extract_tool_calls(text, request).tool_calls
        return [json.loads(each.function.arguments) for each in calls]
    except ValueError:
        return None


def test_the_config_names_each_format():
    assert [AUTO, *FORMATS] == TOOL_CALL_FORMATS and list(WRITERS) == list(FORMATS)


@pytest.mark.parametrize("call_format", WRITERS)
def test_calls_are_read_as_vllm_reads_them_and_also_where_it_fails(call_format, tmp_path):
    name, parser = WRITERS[call_format]
    plain, marked = {"text": "a b", "count": 2}, {"text": f"it ends at {MARKERS} here"}
    chat, text = written(name, tmp_path, call("note", plain))
    assert chat.call_format == call_format
    cases = [(written(name, tmp_path, call("note", marked))[1], [marked])]
    broken = text.replace("a b", "a b" if call_format in ("glm", "qwen3_coder") else 'a " b')
    cases.append(
        (broken.replace("<function=", "<f=").replace("<arg_key>", "") + "\n" + text, [plain])
    )
    if call_format == "gpt-oss":
        cases[1] = (f"{broken}<|end|><|start|>assistant{text}", [plain])
    for turn, wanted in [(text, [plain]), *cases]:
        assert arguments(read(turn, call_format)) == wanted
    assert read(cases[1][0], call_format).broken == 1
    if parser:
        tokenizer = real.tokenizer_for(name)
        tokenizer.add_tokens(["<|python_tag|>"], special_tokens=True)
        assert by_vllm(parser, tokenizer, text) == [plain]
        assert any(by_vllm(parser, tokenizer, turn) != wanted for turn, wanted in cases)


def test_kimis_template_here_writes_what_the_renderers_package_does(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(real.PACKAGES)])
    from renderers.kimi_k2 import KimiK2Renderer

    calls = [call("note", {"text": "é"}, f"functions.note:{number}") for number in range(2)]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    messages.append({"role": "assistant", "content": "Well.", "tool_calls": calls})
    for each in calls:
        messages.append(
            {"role": "tool", "name": "note", "tool_call_id": each["id"], "content": "ok"}
        )
    chat = real.chat_for("kimi_k2")
    theirs = KimiK2Renderer(chat.tokenizer).render(messages, tools=NOTE, add_generation_prompt=True)
    assert chat.prompt("", messages, NOTE) == chat.decode(theirs.token_ids)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", "2"]}, "3", "3"),
        ({"enum": [1, 2]}, "1", 1),
        ({"const": "true"}, "true", "true"),
        ({"$ref": "#/$defs/zip"}, "12345", "12345"),
        ({"allOf": [{"$ref": "#/$defs/zip"}]}, "null", "null"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": "string"}, "\n12\n", "\n12\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "number"}, "1.0", 1.0),
        ({"type": "number"}, "many", "many"),
        ({"$ref": "#/$defs/circle"}, "7", 7),
        ({}, "1,2", "1,2"),
        ({}, "NaN", "NaN"),
        ({"type": "integer"}, "1,000", "1,000"),
    ],
)
def test_a_value_that_is_bare_text_gets_the_type_of_its_schema(schema, text, value):
    definitions = {"zip": {"type": "string"}, "circle": {"$ref": "#/$defs/circle"}}
    tools = [{"name": "f", "parameters": {"properties": {"x": schema}, "$defs": definitions}}]
    turns = {
        "qwen3_coder": f"<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>",
        "glm": f"f\n<arg_key>x</arg_key>\n<arg_value>{text}</arg_value>",
    }
    for call_format, turn in turns.items():
        found = arguments(read(f"<tool_call>{turn}\n</tool_call>", call_format, tools))
        assert json.dumps(found) == json.dumps([{"x": value}])


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        ("hermes", '<tool_call>{"name": "note", "arguments": "{\\"count\\": 1}"}</tool_call>'),
        ("qwen3_coder", "<tool_call><function=note><parameter=count>\n1\n</function></tool_call>"),
        (
            "gpt-oss",
            '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"count":1}',
        ),
        ("mistral", '[TOOL_CALLS]note[CALL_ID]a1b2c3d4e[ARGS]{"count": 1}'),
        (
            "llama3_json",
            '<|python_tag|>{"type": "function", "name": "note", "parameters": {"count": 1}}',
        ),
        ("olmo3", "<function_calls>note(count=1,)</function_calls>"),
    ],
)
def test_models_also_write_calls_in_ways_that_their_templates_do_not(call_format, text):
    parsed = read(text, call_format)
    assert (arguments(parsed), parsed.content, parsed.broken) == ([{"count": 1}], "", 0)


CALL = '<tool_call>{"name": "note", "arguments": {"text": "</think>"}}</tool_call>'


@pytest.mark.parametrize(
    ("context", "text", "parts"),
    [
        ("", "<think>\nhm\n</think>\n\nyes", ("hm", "yes", 0)),
        ("<think>\n", "hm\n</think>\n\nyes </think>", ("hm", "yes </think>", 0)),
        ("<think>\n", "hm, and cut off", ("hm, and cut off", "", 0)),
        ("<think>\n\n</think>\n\n", "a </think> b", ("", "a </think> b", 0)),
        ("", "hm</think>yes", ("hm", "yes", 0)),
        ("", f"so {CALL}", ("", "so", 1)),
        (
            "",
            '<think><tool_call>{"name": "f"}</tool_call></think>',
            ('<tool_call>{"name": "f"}</tool_call>', "", 0),
        ),
        ("", "Use <think> and </think>.", ("", "Use <think> and </think>.", 0)),
        ("", " plain\n", ("", " plain\n", 0)),
    ],
)
def test_thought_is_told_from_answer_wherever_it_was_opened(context, text, parts):
    parsed = read(text, "hermes", context=context)
    assert (parsed.reasoning, parsed.content, len(parsed.calls)) == parts


def test_a_closing_tag_alone_ends_no_thought_in_a_family_that_has_none():
    parsed = read(f"{CALL} closes with </think>", "hermes", reasons=False)
    assert (parsed.reasoning, parsed.content, len(parsed.calls)) == ("", "closes with </think>", 1)


QWEN = "<function=note>\n<parameter=count>\n%d\n</parameter>\n"
GLM = "<tool_call>note\n<arg_key>count</arg_key>\n<arg_value>"


@pytest.mark.parametrize(
    ("call_format", "text", "counts", "broken"),
    [
        (
            "qwen3_coder",
            f"<tool_call>{QWEN % 1}</tool_call><tool_call>{QWEN % 2}</function></tool_call>",
            [2],
            1,
        ),
        (
            "qwen3_coder",
            f"<tool_call>{QWEN % 1}</function><tool_call>{QWEN % 2}</function></tool_call>",
            [2],
            1,
        ),
        (
            "qwen3_coder",
            f"<tool_call>{QWEN % 1}</function>{QWEN % 2}</function></tool_call>",
            [1, 2],
            0,
        ),
        ("glm", f"{GLM}1\n</tool_call>\n{GLM}2</arg_value></tool_call>", [2], 1),
        ("mistral", '[TOOL_CALLS][{"name": "note", "arguments": {"count": 1}}, {"a": 1}]', [1], 1),
        (
            "olmo3",
            "<function_calls>note(count=1)\nnote(count=oops)\nnote(count=3)</function_calls>",
            [1, 3],
            1,
        ),
        ("hermes", '<tool_call>{"name": "", "arguments": {}}</tool_call>', [], 1),
        ("olmo3", "<function_calls>f(a=x," * 5000, [], 32),
        ("gpt-oss", "<|start|>to=a" * 5000, [], 0),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_a_malformed_call_costs_no_other(call_format, text, counts, broken):
    parsed = read(text, call_format)
    assert (arguments(parsed), parsed.broken) == ([{"count": each} for each in counts], broken)


@pytest.mark.parametrize("name", ["glm4moe", "olmo3_instruct", "deepseekv3_v4", "deepseekv3_v5"])
def test_a_tools_name_may_have_spaces(name, tmp_path):
    chat, text = written(name, tmp_path, call("Get Top News", {"n": 1}), tools=[])
    assert [each["function"]["name"] for each in chat.read(text, "").calls] == ["Get Top News"]


PIECES = [*MARKERS.split(), '{"name": "f"}', "<function=f>", "</function>", "<parameter=x>", "f(x="]
PIECES += ["<function_calls>", "<|start|>", "<|message|>", " to=f", "[" * 5000, "<think>", "\n"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)))
def test_any_text_is_read_and_is_kept_if_it_is_only_content(pieces):
    text = "".join(pieces)
    for call_format in FORMATS:
        parsed = read(text, call_format)
        json.dumps(parsed.message)
        assert parsed.calls or "think>" in text or "<|message|>" in text or parsed.content == text


@pytest.mark.parametrize("text", [CALL, 'note(text="a")', '{"tool": "note"}', "<function=note>"])
def test_a_call_in_another_format_looks_like_one(text):
    assert looks_like_a_call(text, NOTE) and not looks_like_a_call("A note (of mine).", NOTE)


@pytest.mark.parametrize(
    ("name", "named", "cause"),
    [
        ("qwen3_5_nothink", "hermes", "format=hermes cannot read .* qwen3_coder is used"),
        ("gemma4", AUTO, r"none of hermes, .* reads a call .*call:"),
        ("lfm2_2_5", "hermes", "none of hermes, "),
    ],
)
def test_a_format_must_read_back_the_templates_own_call(name, named, cause):
    with pytest.raises(InputError, match=cause):
        ChatFormat(real.tokenizer_for(name), call_format=named).require_calls()


def test_a_template_that_writes_no_calls_takes_the_named_format_or_the_one_that_it_mentions():
    named = ChatFormat(real.tokenizer_for("smollm2"), call_format="qwen3_coder")
    named.require_calls()
    others = [real.chat_for(name).call_format for name in ("smollm2", "gemma3", "olmo3_think")]
    assert [named.call_format, *others] == ["qwen3_coder", "hermes", "hermes", "olmo3"]
