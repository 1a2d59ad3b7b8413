"""Properties of SFT and of episodes, on random conversations under every real template.

`python -m tests.chat.test_templates` prints the table of templates against outcomes.
"""

import json
import random
import re
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from transformers import tokenization_utils_base

from hybrid3d.chat.splicing import first_ids, ids_after_turn, rewrites_prompt
from hybrid3d.errors import InputError
from tests.chat import real
from tests.chat.conversations import Writer


@pytest.fixture(autouse=True)
def keep_a_content_of_none(monkeypatch):
    """transformers would drop it, and DeepSeek's templates show a call only beside it."""
    monkeypatch.setattr(tokenization_utils_base, "_normalize_chat_messages", list)


WORD = re.compile(r"Zq\d+w")
KINDS = {  # as the arguments of `Writer`
    "plain": {},
    "system": {"system": True},
    "reasoning": {"reasoning": True},
    "one call": {"calls": 1},
    "several rounds": {"calls": 1, "rounds": 5},
    "several calls": {"calls": 3},
    "text and calls": {"calls": 1, "talks": True},
    "all": {"system": True, "reasoning": True, "calls": 3, "rounds": 5, "talks": True},
}
CAUSES = (
    "leaves out (call|the (content|reasoning|tool calls)|or alters)|chat template failed: ."
    "|at which generation would stop|does not begin message|marked as not trained"
)

# What is known of each template from its text, by a pattern for its name.
R1 = r"deepseek_r1_distill|deepseekv3_v3"  # These show calls only in place of content.
# These open a thought for the model, and cannot show every message after one.
CANNOT_CLOSE = r"deepseek_r1_distill(_training)?$|deepseekv3$"
# These write a message with reasoning in one mode of enable_thinking, and any other in the second.
TWO_MODES = r"qwen3_5_nothink|glm(4_7|5)(_training)?$"
CANNOT_SHOW = {
    "system": r"mistral_v3",
    "reasoning": r"deepseek(_r1_distill(_v2)?|v3(_v\d)?)$|deepseekv3_v[3-6]|gemma3|kimi|llama3"
    r"|mistral(_v\d|_7b.*|_nemo)?(_training)?$|olmo3_instruct|qwen2|qwen3_(coder|vl)"
    r"|qwen3_instruct_2507(_training)?$|smollm2|tinyllama",
    "one call": r"gemma3|llama3(_1_v2)?(_training)?$|mistral(_v\d)?(_training)?$|olmo3_think"
    r"|qwen2(_base|_5_vl)?(_training)?$|smollm|tinyllama",
}
NO_CALLS = CANNOT_SHOW["one call"]
# DeepSeek's first templates leave out the start of each later turn of calls.
CANNOT_SHOW["several rounds"] = rf"{NO_CALLS}|{R1}|deepseekv3(_training)?$"
CANNOT_SHOW["several calls"] = rf"{NO_CALLS}|{R1}|llama3|gptoss"
CANNOT_SHOW["text and calls"] = rf"{NO_CALLS}|{R1}|llama3|mistral_(7b|nemo)"
CANNOT_SHOW["all"] = "|".join(CANNOT_SHOW.values())


def as_the_template_takes(name, messages, tokenizer, options):
    """The messages in the form that the template's own documentation asks for."""
    written = []
    for message in map(dict, messages):
        if calls := message.get("tool_calls"):
            if re.match(rf"{R1}|deepseekv3(_v\d)?$", name):
                message["tool_calls"] = [with_text_arguments(each) for each in calls]
            if re.match(R1, name):
                message["content"] = message["content"] or None
        if name.startswith("gptoss") and "reasoning_content" in message:
            message["thinking"] = message.pop("reasoning_content")
        if re.match("olmo3_think|smollm3|deepseek", name) and message["role"] == "assistant":
            prompt = tokenizer.apply_chat_template(written, **options, add_generation_prompt=True)
            opened = prompt.rstrip().endswith("<think>") and message.get("weight") != 0
            closable = not re.match(R1, name) if calls else re.search("olmo3|training", name)
            if (thought := message.pop("reasoning_content", "")) or (opened and closable):
                message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
        written.append(message)
    if name == "kimi_k2":
        calls = [each for message in written for each in message.get("tool_calls", [])]
        text = json.dumps(written)
        for number, each in enumerate(calls):
            text = text.replace(each["id"], f"functions.{each['function']['name']}:{number}")
        written = json.loads(text)
    if re.match("mistral_(7b|nemo)", name) and written[0]["role"] == "system":
        system, *written = written  # These put it before the last question, but only if unanswered.
        question = [message for message in written if message["role"] == "user"][-1]
        question["content"] = f"{system['content']}\n\n{question['content']}"
    return written


def with_text_arguments(call):
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def words_of(message):
    return WORD.findall(json.dumps(message))


def as_json(calls):
    return json.dumps([each["function"] for each in calls], sort_keys=True)


def check_parts(chat, writer, row):
    """Properties b and c, which must hold under any template at all. Returns the trained turns."""
    places = [
        i for i, m in enumerate(writer.plain) if m["role"] == "assistant" and m.get("weight") != 0
    ]
    runs = real.trained_runs(row)
    assert len(runs) == len(places)
    for index, (context, turn) in zip(places, runs, strict=True):
        assert set(WORD.findall(chat.tokenizer.decode(turn))) == set(words_of(writer.plain[index]))
        assert [token in chat.stop_ids for token in turn] == [False] * (len(turn) - 1) + [True]
        shown = chat.tokenizer.decode(context)
        for message in writer.plain[:index]:
            required = message | {"reasoning_content": ""}
            if "tool_calls" in message and chat.call_format == "gpt-oss":  # It counts as reasoning.
                required["content"] = ""
            assert all(word in shown for word in words_of(required))
    return list(zip(places, runs, strict=True))


def check_ids(name, chat, writer, row, turns):
    """Property a. Returns each turn's generation prompt."""
    tokenizer, prompts = chat.tokenizer, []
    options = {"tokenize": False, "tools": writer.row.get("tools")}
    for ids, _ in row.labelled:
        assert ids.tolist() == tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False)
    for index, (context, turn) in turns:
        before, through = (
            as_the_template_takes(name, writer.plain[:end], tokenizer, options)
            for end in (index, index + 1)
        )
        thinks = {}
        if re.match(TWO_MODES, name):
            thinks = {"enable_thinking": "reasoning_content" in writer.plain[index]}
        prompt = tokenizer.apply_chat_template(
            before, **options, **thinks, add_generation_prompt=True
        )
        whole = tokenizer.apply_chat_template(through, **options)
        text = tokenizer.decode(context + turn[:-1])
        if name.startswith("gptoss") and not whole.startswith(prompt):  # It drops the reasoning.
            assert whole.endswith("<|start|>assistant" + tokenizer.decode(turn))
        else:
            assert whole.startswith(text)
            stop, rest = tokenizer.decode(turn[-1]), whole.removeprefix(text)
            assert rest.startswith(stop) or (not rest and re.match(f"glm|{R1}", name))
        if not text.startswith(prompt):
            assert re.match(CANNOT_CLOSE, name)
            prompt = prompt.removesuffix("<think>\n")
        # White space at the prompt's end may be split in another way once the answer follows it.
        assert prompt.startswith(tokenizer.decode(context))
        assert not prompt.removeprefix(tokenizer.decode(context)).strip()
        prompts.append(prompt)
    return prompts


def check_calls(chat, writer, turns):
    """Property d."""
    for index, (context, turn) in turns:
        message = writer.plain[index]
        parsed = chat.read(chat.text(turn), chat.end_of(context), writer.row.get("tools"))
        assert as_json(parsed.calls) == as_json(message.get("tool_calls", [])) and not parsed.broken
        said = message.get("reasoning_content", "").strip(), message["content"].strip()
        if chat.call_format == "gpt-oss" and parsed.calls:
            said = "".join(said), ""
        assert (parsed.reasoning, parsed.content.strip()) == said


def without_thought(prompt):
    return re.sub(r"(</?think>\s*)*$", "", prompt)


def check_episode(name, chat, writer, turns, prompts):
    """Property e, with the steps that `tool_agent` and the endpoint take."""
    tokenizer, tools, messages = chat.tokenizer, writer.row.get("tools"), writer.plain
    for (index, (context, turn)), (following, _), prompt, wanted in zip(
        turns, turns[1:], prompts, prompts[1:], strict=False
    ):
        history, new = messages[: index + 1], messages[index + 1 : following]
        if any(message["role"] == "assistant" for message in new):
            continue  # No episode says an untrained turn.
        if rewrites_prompt(chat, history, new, tools):
            assert re.match("mistral_(7b|nemo)", name)
            assert tokenizer.decode(first_ids(chat, history + new, tools, history + new)) == wanted
            continue
        between = ids_after_turn(chat, turn[-1], history, new, tools)
        got = tokenizer.decode(context + turn + between)
        if re.match(f"{TWO_MODES}|{CANNOT_CLOSE}", name):
            got, wanted = without_thought(got), without_thought(wanted)
        if wanted.startswith(tokenizer.decode(context + turn)):
            assert got == wanted
        else:  # The template has rewritten turns that the episode keeps as they were sampled.
            assert WORD.search(prompt).start() == WORD.search(wanted).start()
            added = got.removeprefix(tokenizer.decode(context + turn))
            assert wanted.endswith(added)
            last = tokenizer.encode(wanted.removesuffix(added), add_special_tokens=False)[-1]
            closers = ["<|im_end|>", "<|end|>", "<｜tool▁call▁end｜>"]
            assert last == turn[-1] or tokenizer.decode(last) in closers
    first, _ = turns[0]
    start = tokenizer.decode(first_ids(chat, messages[:first], tools, messages))
    if re.match(f"{TWO_MODES}|{CANNOT_CLOSE}", name):
        start, prompts = without_thought(start), [without_thought(prompts[0])]
    assert start == prompts[0]


def outcome(name, folder, seed, kind, sentencepiece=False):
    """Load a random row, and check it. Returns the cause if it is refused."""
    rng = random.Random(f"{seed} {kind}")
    odd = {name: rng.random() < 0.5 for name in ("system", "reasoning", "talks")}
    odd |= {"calls": rng.choice([0, 1, 3]), "rounds": rng.choice([1, 4]), "odd": True}
    writer, chat = Writer(rng, **KINDS.get(kind, odd)), real.chat_for(name, sentencepiece)
    try:
        (row,) = real.load(chat, folder, writer.row)
    except InputError as error:
        assert re.search(rf"rows\.jsonl, line 1: .*({CAUSES})", str(error))
        return str(error)
    turns = check_parts(chat, writer, row)
    if name in real.OURS:
        prompts = check_ids(name, chat, writer, row, turns)
        check_calls(chat, writer, turns)
        check_episode(name, chat, writer, turns, prompts)
    return None


@pytest.mark.parametrize("name", real.OURS)
def test_a_row_is_trained_as_it_is_generated_or_else_refused(name, tmp_path):
    for kind in KINDS:
        for seed in range(2):
            cause = outcome(name, tmp_path, f"{name} {seed}", kind)
            assert not cause or re.match(CANNOT_SHOW.get(kind, "$"), name), f"{kind}: {cause}"
    for seed in range(6):
        outcome(name, tmp_path, f"{name} {seed}", "odd")


def test_deepseeks_calls_are_trained_though_transformers_would_drop_them(tmp_path, monkeypatch):
    monkeypatch.undo()
    writer = Writer(random.Random(0), calls=1)
    chat = real.chat_for("deepseek_r1_distill")
    (row,) = real.load(chat, tmp_path, writer.row)
    check_calls(chat, writer, check_parts(chat, writer, row))


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_v2", "tinyllama"])
def test_the_same_holds_for_a_tokenizer_that_puts_a_space_before_a_text(name, tmp_path):
    for kind in "plain", "system", "one call":
        for seed in range(4):
            cause = outcome(name, tmp_path, seed, kind, sentencepiece=True)
            assert not cause or re.match(CANNOT_SHOW.get(kind, "$"), name), f"{kind}: {cause}"


def test_under_other_families_templates_nothing_is_lost_in_silence(tmp_path):
    others = [name for name in real.TEMPLATES if name not in real.OURS]
    causes = [outcome(name, tmp_path, name, kind) for name in others for kind in [*KINDS, "odd"]]
    assert causes.count(None) > len(causes) / 2


def print_outcomes(rows=20):
    names = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for name in real.TEMPLATES:
            trained = Counter()
            for kind in [*KINDS, "odd"]:
                for seed in range(rows):
                    trained[kind] += outcome(name, Path(folder), seed, kind) is None
            chat = real.chat_for(name)
            read = (
                chat.call_format if chat.reads_its_calls else "unread" if chat.writes_calls else "-"
            )
            names[name not in real.OURS, read, *trained.values()].append(name)
    print(f"Rows that are trained, of {rows}; the others are refused.\n")
    print(
        "| templates | calls |",
        " | ".join([*KINDS, "odd"]),
        "|\n" + "|---" * (len(KINDS) + 3) + "|",
    )
    for (other, *cells), each in sorted(names.items()):
        print(f"| {'(other) ' * other}{', '.join(each)} |", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    print_outcomes()
