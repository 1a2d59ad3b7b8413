"""Prompt files, and the prompts made from them."""

import gzip
import json
from contextlib import ExitStack
from decimal import Decimal
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers

from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.tokenizer import load_tokenizer, read_chat_template
from hybrid3d.cli import main
from hybrid3d.config import load_config
from hybrid3d.config.schema import Data
from hybrid3d.data.feed import PromptFeed
from hybrid3d.data.prompts import load_prompts
from hybrid3d.data.rows import read_rows
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.startup.inputs import read_inputs
from tests import ranks, tiny

ROWS = [tiny.row("one é\u2028"), tiny.row("two", extra_info={"index": 2})]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def load(tmp_path):
    standard = tiny.write_tokenizer(tmp_path / "tokenizer")

    def load(*files, tokenizer=standard, samples=-1, **settings):
        paths = [
            tiny.write_rows(tmp_path / "rows.jsonl", f) if isinstance(f, list) else f for f in files
        ]
        data = Data(**settings)
        chat = ChatFormat(tokenizer, options=data.apply_chat_template_kwargs)
        return load_prompts([*map(str, paths)], samples, data, chat, 101)

    load.tokenizer = standard
    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSON", LINES.rstrip().encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl", ("\n" + LINES.replace("\n", " \r\n\r\n")).encode()),
        ("a.jsonl", LINES.replace("\n", "\n\ufeff").encode()),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert [row for _, row in read_rows(str(tmp_path / name))] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"prompt": \n', "line 4"),
        ("a.jsonl", LINES + "5", "line 3: expected an object"),
        ("a.jsonl", LINES + '{"question": "x"}', "line 3: column 'prompt'.* has question"),
        (
            "a.jsonl",
            '{"prompt": [{"role": "user"}]}',
            "line 1: column 'prompt'.*message 1 is .*user",
        ),
        ("a.jsonl", '{"prompt": "x", "reward_model": 3}', "line 1: reward_model"),
        ("a.jsonl", '{"prompt": "x", "images": ["a"]}', "line 1: .*images"),
        ("a.jsonl", '{"prompt": "\\ud800"}', "line 1"),
        ("a.jsonl", json.dumps({"prompt": str(ROWS[0]["prompt"])}), "line 1: .*spells out"),
        ("a.jsonl", '{"prompt": [{"role": "User", "content": ""}]}', "line 1: .*role 'User'"),
        ("a.jsonl", '{"prompt": "x", "extra_info": "{a: 1}"}', "line 1: extra_info: not valid"),
        ("a.jsonl", '{"prompt": "x", "extra_info": "[1]"}', "line 1: extra_info must be an obj"),
        ("a.jsonl", '{"prompt": "x", "max_response_length": 8.5}', "line 1: max_response_length"),
        ("a.jsonl", '{"prompt": "x", "max_response_length": true}', "line 1: max_response_length"),
        ("a.jsonl", "\n", "no rows"),
        ("a.parquet", "text", "Parquet"),
        ("a.csv", "a,b", "expected a .parquet"),
    ],
)
def test_a_bad_row_is_named(name, content, message, load, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(tmp_path / name)


def test_the_limit_applies_to_the_whole_templated_prompt(load, caplog):
    options = {"tools": [{"name": "add"}]}
    rows = [tiny.row("x" * n) for n in (5, 6)]
    for row in rows:
        row["prompt"].insert(0, {"role": "system", "content": "be good"})
    ids = load.tokenizer.apply_chat_template(
        rows[0]["prompt"], add_generation_prompt=True, **options
    )["input_ids"]
    settings = {"apply_chat_template_kwargs": options, "max_prompt_length": len(ids)}
    (kept,) = load(rows, filter_overlong_prompts=True, **settings)
    assert kept.ids.tolist() == ids
    assert "1 of 2 prompts are over" in caplog.text
    with pytest.raises(InputError, match=r"rows\.jsonl: 1 of 1 prompts are over"):
        load(rows[1:], filter_overlong_prompts=True, **settings)
    with pytest.raises(InputError, match=r"line 2: .*max_prompt_length"):
        load(rows, **settings)
    with pytest.raises(InputError, match=r"line 1: .*max_prompt_length"):
        load([tiny.row("x" * 10**7)], **settings)


def test_other_columns_can_hold_the_prompt_and_the_source(load):
    row = tiny.row("not this", question=[{"role": "user", "content": "this"}], kind="mine")
    (prompt,) = load([row], prompt_key="question", reward_fn_key="kind")
    assert (prompt.messages, prompt.data_source) == (row["question"], "mine")


def test_truncation_and_subsets(load):
    whole = load([tiny.row("abcdefgh")])[0].ids.tolist()
    for side, want in {
        "left": whole[-5:],
        "right": whole[:5],
        "middle": whole[:2] + whole[-3:],
    }.items():
        assert (
            load([tiny.row("abcdefgh")], truncation=side, max_prompt_length=5)[0].ids.tolist()
            == want
        )
    rows = [tiny.row("q", truth=n) for n in range(20)]
    assert [p.ground_truth for p in load(rows, samples=3, shuffle=False)] == [0, 1, 2]
    assert len({p.ground_truth for p in load(rows, samples=3)} - {0, 1, 2}) > 0


def test_one_bos_though_template_and_tokenizer_both_add_it(load):
    backend = tokenizers.Tokenizer.from_str(load.tokenizer.backend_tokenizer.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", chat_template=tiny.TEMPLATE
    )
    assert tokenizer("a")["input_ids"][0] == 1
    rows = [tiny.row("a"), tiny.row("b")]
    rows[1]["prompt"].insert(0, {"role": "system", "content": "s"})
    for row, prompt in zip(rows, load(rows, tokenizer=tokenizer), strict=True):
        want = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        assert prompt.ids.tolist() == want
        assert want.count(1) == 1


def test_each_file_keeps_its_own_types(load, tmp_path):
    cases = [("7", {"a": 1}), (7, {"b": "x"}), ([7, 8], None)]
    paths = [tmp_path / f"{index}.parquet" for index in range(3)]
    for path, (truth, extra) in zip(paths, cases, strict=True):
        table = pyarrow.Table.from_pylist([tiny.row("q", truth, extra_info=extra)])
        pyarrow.parquet.write_table(table, path)
    got = [(prompt.ground_truth, prompt.extra_info) for prompt in load(*paths)]
    assert repr(got) == repr([(truth, extra or {}) for truth, extra in cases])


def test_epochs_draw_each_prompt_once_in_a_new_order(load, tmp_path):
    def feed(*more):
        path = tiny.write_rows(
            tmp_path / "p.jsonl", [tiny.row("q", n, "openai/gsm8k") for n in range(14)]
        )
        settings = [f"data.train_files={path}", "data.train_batch_size=4", "trainer.total_epochs=2"]
        alone = SimpleNamespace(broadcast_from_rank0=lambda make: make())
        return PromptFeed(load_config([*settings, *more]), ChatFormat(load.tokenizer), 101, alone)

    prompts = feed()
    drawn = [prompt.ground_truth for batch in iter(prompts.draw, []) for prompt in batch]
    assert (prompts.order.total_steps, len(drawn)) == (6, 24)
    assert len(set(drawn[:12])) == len(set(drawn[12:])) == 12
    assert drawn[:12] != drawn[12:]
    with pytest.raises(InputError, match="train_batch_size=15 is more than the 14"):
        feed("data.train_batch_size=15")


def test_a_row_without_a_scorer_is_refused_before_any_model_loads(models, job):
    config = load_config(job(models("llama"), custom_reward_function__path="null"))
    with pytest.raises(InputError, match="line 1: data_source 'tiny' has no built-in scorer"):
        read_inputs(resolve(config, 1), ranks.ALONE, ExitStack(), trains=True)


def test_the_quickstarts_splits_share_no_pair():
    train, test = (
        {
            frozenset(filter(str.isdigit, row["prompt"][0]["content"]))
            for _, row in read_rows(f"builtin:sums/{split}")
        }
        for split in ("train", "test")
    )
    assert len(train | test) == 55
    assert test and not train & test


def test_gsm8k_becomes_verls_rows(tmp_path):
    raw = {"question": "How many?", "answer": "Some.\n#### 1,072"}
    for split in "train", "test":
        tiny.write_rows(tmp_path / f"{split}.jsonl", [raw])
    assert main(["data", "gsm8k", "--source", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    text = 'How many? Let\'s think step by step and output the final answer after "####".'
    extra = {"split": "test", "index": 0, **raw}
    assert pyarrow.parquet.read_table(tmp_path / "out/test.parquet").to_pylist() == [
        tiny.row(text, "1072", "openai/gsm8k", ability="math", extra_info=extra)
    ]


def chat(*turns):
    return {"prompt": [{"role": role, "content": content} for role, content in turns]}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def each_message(body):
    return "{% for m in messages %}" + body + ";{% endfor %}"


def write_parquet(path, rows, schema=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), path)
    return path


@pytest.fixture
def render(load):
    """render(template, file) is the text of each of the file's prompts."""

    def render(template, file):
        load.tokenizer.chat_template = template
        return [load.tokenizer.decode(prompt.ids) for prompt in load(file)]

    return render


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("{% if m.content is string %}{{ m.content }}{% endif %}", "What is\n2+3?;"),
        ("{{ m.content }}", "What is\n2+3?;"),
        ("{{ '' + m.content }}", "What is\n2+3?;"),
        ("{{ m.content | tojson }}", '"What is\\n2+3?";'),
        ("{% for part in m.content %}({{ part.text }}){% endfor %}", "(What is)(2+3?);"),
    ],
)
def test_text_parts_reach_the_prompt_under_any_template(body, want, render, load):
    rows = [chat(("user", parts("What is", "2+3?")))]
    assert render(each_message(body), rows) == [want]
    assert load(rows)[0].messages == chat(("user", "What is\n2+3?"))["prompt"]


KNOWN_ROLES = each_message("{% if m.role in ['user', 'assistant'] %}{{ m.content }}{% endif %}")
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (KNOWN_ROLES, chat(("human", "2+3?")), "message 1, whose role is 'human'"),
        (KNOWN_ROLES, chat(("system", "brief"), ("user", "be brief")), "message 1"),
        ("{{ messages[-1].content }}", chat(("user", "q"), ("user", "q")), "message 1"),
        (each_message("{{ m.content[:60] }}"), chat(("user", "q" * 61)), "message 1"),
        (each_message("{{ m.content.split('</think>')[-1] }}"), chat(("user", "a</think>b")), "1"),
        (KNOWN_ROLES, {"prompt": [*ROWS[1]["prompt"], CALL]}, "message 2"),
        (KNOWN_ROLES, chat(("user", [*parts("q"), {"type": "image"}])), "0 images.* places for 1"),
        (KNOWN_ROLES, chat(("user", [{"type": "text", "content": "q"}])), "must be text or images"),
    ],
)
def test_a_message_that_would_not_reach_the_model_is_refused(template, row, message, render):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 2: .*{message}"):
        render(template, [tiny.row("fine"), row])


@pytest.mark.parametrize(
    "template",
    [
        each_message("{{ m.content | trim }}"),
        each_message("{{ m.content.replace('\n\n', '\n').replace('/no_think', '') }}"),
        each_message("{{ m.content.split('</think>')[-1] }}"),
        each_message("{{ m.content | tojson if m.role == 'tool' else m.content }}"),
        "{% for m in messages | reverse %}{{ m.content }}{% endfor %}",
    ],
)
def test_a_template_may_trim_reorder_quote_and_drop_past_reasoning(template, render, load):
    row = chat(
        ("system", " Be /no_think brief.\n"),
        ("user", "One\n\ntwo"),
        ("assistant", "<think>hm</think>\n\nThree"),
        ("tool", '{"a":\n1}'),
        ("user", ""),
    )
    assert render(template, [row]) == [
        load.tokenizer.apply_chat_template(row["prompt"], tokenize=False)
    ]


def test_parquets_null_fields_do_not_reach_the_template(render, tmp_path):
    def calling(**arguments):
        call = {"function": {"name": "add", "arguments": arguments}}
        return {"prompt": [*ROWS[1]["prompt"], CALL | {"tool_calls": [call]}]}

    rows = [calling(a=1), calling(b=2)]
    body = "{{ m.tool_calls[0].function | tojson if 'tool_calls' in m else m.content }}"
    want = [f'two;{{"name": "add", "arguments": {x}}};' for x in ('{"a": 1}', '{"b": 2}')]
    assert render(each_message(body), write_parquet(tmp_path / "a.parquet", rows)) == want
    assert '{"a": null}' in render(each_message(body), [calling(a=None)])[0]


def test_a_custom_template_is_its_text_or_its_files(load, tmp_path):
    template, folder = "{{ messages[0].content }} é", tmp_path / "tokenizer"
    (tmp_path / "t.jinja").write_text(template, "utf-8-sig")
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": template}))
    for value in template, f"{tmp_path}/t.jinja", f"{tmp_path}/t.json":
        assert load_tokenizer(folder, False, value).chat_template == template
        assert read_chat_template(value) == template
    (tmp_path / "notes.txt").write_text("no Jinja")
    for value in "chatml", "{question}" * 99, tmp_path / "x.jinja", tmp_path / "notes.txt", folder:
        with pytest.raises(InputError, match="custom_chat_template"):
            load_tokenizer(folder, False, str(value))


def test_whole_numbers_of_any_type_limit_the_response(load, tmp_path):
    given = [8.0, [4.0, 2], float("nan"), None]
    prompts = load([tiny.row("q", max_response_length=each) for each in given])
    prompts += load(
        write_parquet(tmp_path / "a.parquet", [tiny.row("q", max_response_length=Decimal("8.0"))])
    )
    assert repr([prompt.limits for prompt in prompts]) == "[(8,), (4, 2), (), (), (8,)]"


def test_named_fields_may_be_maps_or_json_text(load, tmp_path):
    fields = {"reward_model": {"ground_truth": '{"a": 1}'}, "extra_info": {"split": "train"}}
    text = pyarrow.string()
    schema = pyarrow.schema({"prompt": text} | dict.fromkeys(fields, pyarrow.map_(text, text)))
    maps = write_parquet(tmp_path / "a.parquet", [{"prompt": "q"} | fields], schema)
    as_text = [{"prompt": "q"} | {name: json.dumps(value) for name, value in fields.items()}]
    got = [(prompt.ground_truth, prompt.extra_info) for prompt in load(maps, as_text)]
    assert got == [('{"a": 1}', {"split": "train"})] * 2


def test_a_folder_is_its_parquet_parts_in_order(load, tmp_path):
    folder = tmp_path / "train.parquet"
    for name, truth in ("part-10", "c"), ("part-2", 2), ("_temporary/part-0", "no"), (".x", "no"):
        write_parquet(folder / f"{name}.parquet", [tiny.row("q", truth)])
    (folder / "README.md").touch()
    first, second = load(folder)
    assert (first.ground_truth, second.ground_truth) == (2, "c")
    assert second.where == f"{folder}/part-10.parquet, row 1"

    table = pyarrow.Table.from_pylist([tiny.row("q", source=name) for name in ("a/b", "c")])
    pyarrow.parquet.write_to_dataset(table, tmp_path / "hive", partition_cols=["data_source"])
    assert [prompt.data_source for prompt in load(tmp_path / "hive")] == ["a/b", "c"]


def test_a_folder_of_several_splits_or_of_no_parts_is_refused(load, tmp_path):
    for split in "train", "test":
        write_parquet(tmp_path / f"both/{split}-00000-of-00001.parquet", ROWS)
    with pytest.raises(InputError, match=r"both: test-.* and train-.* different splits"):
        load(tmp_path / "both")
    with pytest.raises(InputError, match=r"tokenizer: the folder has no \.parquet"):
        load(tmp_path / "tokenizer")


def test_a_nested_column_of_over_two_gigabytes_is_read(tmp_path):
    # As a dictionary, the text is in the file and in this test's memory only once.
    texts = pyarrow.DictionaryArray.from_arrays([0] * 2100, ["x" * 2**20])
    table = pyarrow.table({"extra_info": pyarrow.StructArray.from_arrays([texts], ["tests"])})
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(table, path, store_schema=False, dictionary_pagesize_limit=2**22)
    assert sum(len(row["extra_info"]["tests"]) for _, row in read_rows(str(path))) == 2100 * 2**20


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 101 + "]" * 101, "nested more than 100 deep"),
        ("[" * 10**5, "nested more than 100 deep"),
        ("1" * 10**5, "an integer has over 4300 digits"),
    ],
    ids=["deep", "endless", "digits"],
)
def test_absurd_json_is_refused_by_its_line(value, message, load, tmp_path):
    fields = f'{{"a": {value}}}'
    for extra in fields, json.dumps(fields):
        (tmp_path / "a.jsonl").write_text(LINES + f'{{"prompt": "q", "extra_info": {extra}}}')
        with pytest.raises(InputError, match=rf"a\.jsonl, line 3: .*{message}"):
            load(tmp_path / "a.jsonl")


def test_a_huge_row_and_a_gzip_bomb_are_refused(load, tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b" " * 2**20) * 300)
    with pytest.raises(InputError, match=r"a\.jsonl\.gz: it unpacks to over 100 times"):
        load(tmp_path / "a.jsonl.gz")
    rows = [{"prompt": "q", "tests": ["x" * 2**19] * count} for count in (1, 513)]
    with pytest.raises(InputError, match="row 2: the row is larger than 256 MiB"):
        load(write_parquet(tmp_path / "a.parquet", rows))


def test_a_very_long_prompt_is_truncated_to_its_own_ends(load):
    row = tiny.row("start" + "x" * 10**5 + "end")
    ids = load.tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    (prompt,) = load([row], truncation="middle", max_prompt_length=30)
    assert prompt.ids.tolist() == ids[:15] + ids[-15:]


def test_a_prompts_row_counts_over_all_files_and_rows_left_out(load, tmp_path):
    rows = [tiny.row("x" * (99 if n % 3 == 0 else 1), truth=n) for n in range(12)]
    files = write_parquet(tmp_path / "a.parquet", rows[:5]), rows[5:]
    prompts = load(*files, samples=10, filter_overlong_prompts=True, max_prompt_length=50)
    assert [prompt.row for prompt in prompts] == [prompt.ground_truth for prompt in prompts] != []
