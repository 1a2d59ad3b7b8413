"""Prompt files, and the prompts made from them."""

import gzip
import json
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers

import tiny
from hybrid3d.cli import main
from hybrid3d.config import load_config
from hybrid3d.config.schema import Data
from hybrid3d.data.feed import PromptFeed
from hybrid3d.data.prompts import load_prompts
from hybrid3d.data.rows import read_rows
from hybrid3d.errors import InputError

ROWS = [tiny.row("one é\u2028"), tiny.row("two", extra_info={"index": 2})]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def load(tmp_path):
    standard = tiny.write_tokenizer(tmp_path / "tokenizer")

    def load(*files, tokenizer=standard, samples=-1, **settings):
        paths = [
            tiny.write_rows(tmp_path / "rows.jsonl", f) if isinstance(f, list) else f for f in files
        ]
        return load_prompts([*map(str, paths)], samples, Data(**settings), tokenizer, 101)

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
        ("a.jsonl", '{"prompt": [{"role": "user"}]}', "line 1: column 'prompt'.*it is .*user"),
        ("a.jsonl", '{"prompt": "x", "reward_model": 3}', "line 1: reward_model"),
        ("a.jsonl", '{"prompt": "x", "images": ["a"]}', "line 1: .*images"),
        ("a.jsonl", '{"prompt": "\\ud800"}', "line 1"),
        ("a.jsonl", json.dumps({"prompt": str(ROWS[0]["prompt"])}), "line 1: .*spells out"),
        ("a.jsonl", '{"prompt": [{"role": "User", "content": ""}]}', "line 1: .*role 'User'"),
        ("a.jsonl", "\n", "no rows"),
        ("a.parquet", "text", "Parquet"),
        ("a.csv", "a,b", "expected a .parquet"),
    ],
)
def test_a_bad_row_is_named(name, content, message, load, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(tmp_path / name)


def test_f31_the_limit_applies_to_the_whole_templated_prompt(load, caplog):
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


def test_f32_one_bos_though_template_and_tokenizer_both_add_it(load):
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


def test_f33_each_file_keeps_its_own_types(load, tmp_path):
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
        alone = SimpleNamespace(from_first=lambda make: make())
        return PromptFeed(load_config([*settings, *more]), load.tokenizer, 101, alone)

    prompts = feed()
    drawn = [prompt.ground_truth for batch in iter(prompts.draw, []) for prompt in batch]
    assert (prompts.order.total_steps, len(drawn)) == (6, 24)
    assert len(set(drawn[:12])) == len(set(drawn[12:])) == 12
    assert drawn[:12] != drawn[12:]
    with pytest.raises(InputError, match="train_batch_size=15 is more than the 14"):
        feed("data.train_batch_size=15")
    with pytest.raises(InputError, match="line 1: data_source 'unknown' has no built-in scorer"):
        feed("data.reward_fn_key=other")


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
