"""Supervised fine-tuning, against transformers' own loss on labelled conversations."""

import json
import random
import shutil
import string

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from hybrid3d.chat.format import ChatFormat
from hybrid3d.config import load_config
from hybrid3d.config.programs import SFT
from hybrid3d.data.conversations import load_conversations
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from tests import oracle, ranks, tiny
from tests.checkpoints import stored

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<bos>{{ m.role }}:{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<x>{{ c.function.name }}{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<bos>assistant:{% endif %}"
)
# Like Qwen3's, it keeps the reasoning of the last message alone.
DROPS_REASONING = TEMPLATE.replace(
    "m.content or ''", "m.content if loop.last else m.content.split('</think>')[-1]"
)
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def conversations(count, seed=0):
    rng = random.Random(seed)

    def message(role):
        return {
            "role": role,
            "content": "".join(rng.choices(string.ascii_letters, k=rng.randint(1, 9))),
        }

    for index in range(count):
        messages = [message(role) for role in ["user", "assistant"] * rng.randint(1, 3)]
        if index % 2:
            call = {"role": "assistant", "content": None, "tool_calls": [TOOLS[0]]}
            messages[1:1] = [call, message("tool")]
        yield {"messages": messages} | ({"tools": TOOLS} if index % 2 else {})


def labelled(row, tokenizer):
    """Built by hand from the pieces that TEMPLATE writes."""
    pieces = [(json.dumps(row["tools"]), False)] if "tools" in row else []
    for m in row["messages"]:
        text = (m["content"] or "") + "<x>look" * ("tool_calls" in m) + "<eos>"
        pieces += [(f"<bos>{m['role']}:", False), (text, m["role"] == "assistant")]
    each = [
        (i, trained)
        for text, trained in pieces
        for i in tokenizer.encode(text, add_special_tokens=False)
    ]
    return torch.tensor([[i for i, _ in each]]), torch.tensor([[i if t else -100 for i, t in each]])


def plain_loss(model, tokenizer, rows):
    pairs = [labelled(row, tokenizer) for row in rows]
    count = sum((labels != -100).sum() for _, labels in pairs)
    return sum(model(ids, labels=labels, num_items_in_batch=count).loss for ids, labels in pairs)


@pytest.fixture
def sft(tmp_path):
    """sft(model, *more) is a command line with verl's SFT keys."""
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    rows = [{"tools": None} | row for row in conversations(12)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet")
    tiny.write_rows(tmp_path / "val.jsonl", conversations(3, seed=1))
    return lambda model, *more: [
        f"model.path={model}",
        f"model.custom_chat_template={template}",
        f"data.train_files={tmp_path / 'train.parquet'}",
        f"data.val_files={tmp_path / 'val.jsonl'}",
        f"trainer.default_local_dir={tmp_path / 'sft'}",
        *["data.train_batch_size=4", "data.shuffle=false", "data.max_length=220", "optim.lr=1e-2"],
        *["data.max_token_len_per_gpu=256", "optim.eps=1e-3", "trainer.total_epochs=1"],
        *["trainer.logger=console", "trainer.test_freq=3"],
        *more,
    ]


def fine_tune(world, overrides):
    from hybrid3d import Session
    from hybrid3d.main_sft import run_trainer

    job = resolve(load_config(overrides, program=SFT), world.size)
    with Session.for_training(job, world) as session:
        gradients = ranks.record_gradients(ranks.model(session))
        run_trainer(session)
        assert ranks.engines(session).replicas is None
    return gradients


LAYOUTS = {
    "1 rank": (1, "qwen3", []),
    "TP2.PP2": (
        4,
        "qwen2",
        ["engine=megatron", *(f"engine.{n}_model_parallel_size=2" for n in ("tensor", "pipeline"))],
    ),
    "FSDP, DP2": (2, "llama", ["engine=fsdp", "engine.fsdp_size=2", "data.use_dynamic_bsz=false"]),
}


@pytest.mark.ranks
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_and_its_gradients_equal_transformers(layout, models, sft, tmp_path):
    size, family, settings = LAYOUTS[layout]
    overrides = sft(folder := models(family), *settings)
    recorded = ranks.run(size, fine_tune, overrides)

    model, tokenizer = oracle.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    optimizer, rows = (
        oracle.adamw(model, load_config(overrides, program=SFT).actor.optim),
        [*conversations(12)],
    )
    losses, gradients = [], []
    for start in 0, 4, 8:
        model.zero_grad()
        (loss := plain_loss(model, tokenizer, rows[start : start + 4])).backward()
        losses.append(loss.item())
        gradients.append(oracle.as_stored(model, lambda p: p.grad.clone()))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    oracle.assert_same_gradients(recorded, gradients)
    _, *metrics = tiny.read_lines(tmp_path / "sft/metrics.jsonl")
    assert [row["train/loss"] for row in metrics] == pytest.approx(losses, rel=1e-4)
    held_out = plain_loss(model, tokenizer, conversations(3, seed=1)).item()
    assert (tmp_path / "sft/global_step_3").is_dir(), "the last step is saved without save_freq"
    assert metrics[-1]["val/loss"] == pytest.approx(held_out, rel=1e-4)


@pytest.mark.ranks
@pytest.mark.parametrize("lora", [[], ["model.lora_rank=2"]], ids=["whole", "LoRA"])
def test_a_run_resumes_exactly_and_its_checkpoint_is_a_model_for_rl(
    lora, models, sft, job, tmp_path
):
    from hybrid3d.checkpoint.export import export

    overrides = sft(models("gemma3"), "trainer.save_freq=2", "data.shuffle=true", *lora)
    ranks.run(1, fine_tune, overrides)
    want = stored(end := tmp_path / "sft/global_step_3")
    shutil.rmtree(end)
    assert len(ranks.run(1, fine_tune, overrides)[0]) == 1
    torch.testing.assert_close(stored(end), want, rtol=0, atol=0)

    results = ranks.run(1, ranks.fit, job(end, steps=1, trainer__save_freq=1))
    export(end, tmp_path / "exported", merge=True)
    plain = oracle.Run(load_config(job(tmp_path / "exported")))
    plain.step(tiny.read_lines(tmp_path / "samples/1.jsonl"))
    oracle.assert_same_gradients([results[0]["gradients"]["actor"]], plain.gradients["actor"])
    export(tmp_path / "run/global_step_1", tmp_path / "final")
    assert not any(oracle.from_pretrained(tmp_path / "final", output_loading_info=True)[1].values())
    with pytest.raises(InputError, match="lies in a checkpoint of trainer"):
        resolve(load_config(job(end, trainer__default_local_dir=end.parent)), 1)


@pytest.fixture
def read(tmp_path):
    """read(messages, *settings) is each sequence of a row, with its trained text in brackets."""

    def read(messages, *settings, template=TEMPLATE):
        tokenizer = tiny.write_tokenizer(tmp_path / "tokenizer", template)
        roles = ["user", "assistant"] * 9
        rows = [
            {"messages": [{"role": r, "content": c} for r, c in zip(roles, messages, strict=False)]}
        ]
        files, data = (
            [str(tiny.write_rows(tmp_path / "rows.jsonl", rows))],
            load_config(settings, program=SFT).data,
        )
        (row,) = load_conversations(files, -1, data, ChatFormat(tokenizer), 101)
        texts = (
            "".join(
                f"[{tokenizer.decode(i)}]" if trained else tokenizer.decode(i)
                for i, trained in zip(*each, strict=True)
            )
            for each in row.labelled
        )
        return [text.replace("][", "").replace("<bos>", "") for text in texts]

    return read


def test_each_turn_is_trained_in_the_context_that_it_would_be_generated_in(read):
    messages = ["a", "r</think>b", "c", "s</think>d", "unanswered"]
    first = "user:a<eos>assistant:[r</think>b<eos>]"
    assert read(messages) == [f"{first}user:c<eos>assistant:[s</think>d<eos>]"]
    second = "user:a<eos>assistant:b<eos>user:c<eos>assistant:[s</think>d<eos>]"
    assert read(messages, template=DROPS_REASONING) == [first, second]


def test_a_long_or_odd_row_is_refused_or_cut_as_the_keys_say(read):
    limit = "data.max_length=22"
    assert read(["a", "bcdefg"], limit, "data.truncation=right") == ["user:a<eos>assistant:[bcd]"]
    for match, arguments, options in [
        (r"line 1: .* over data\.max_length=22", (["a", "bcdefg"], limit), {}),
        ("1 of 1 rows do not fit", (["aaaaaa", "b"], limit, "data.truncation=right"), {}),
        ("line 1: a conversation needs an assistant's", (["a"],), {}),
        (r"column 'chat' \(data\.messages_key\)", (["a", "b"], "data.messages_key=chat"), {}),
        (
            "leaves out the reasoning of message 2",
            (["a", "why</think>b"],),
            {"template": DROPS_REASONING.replace("loop.last", "false")},
        ),
        ("ignore_input_ids_mismatch", (["a", "b"],), {"template": tiny.TEMPLATE}),
    ]:
        with pytest.raises(InputError, match=match):
            read(*arguments, **options)


def test_a_calls_arguments_are_trained_as_an_object_however_the_row_has_them(tmp_path):
    tokenizer = tiny.write_tokenizer(tmp_path, TEMPLATE.replace(".name }}", " | tojson }}"))
    calls = ({"function": {"name": "f", "arguments": each}} for each in ({"a": 1}, '{"a": 1}'))
    answers = ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls)
    rows = [{"messages": [{"role": "user", "content": "?"}, answer]} for answer in answers]
    files, data = [str(tiny.write_rows(tmp_path / "rows.jsonl", rows))], load_config([]).data
    first, second = (
        row.labelled[0].ids
        for row in load_conversations(files, -1, data, ChatFormat(tokenizer), 101)
    )
    assert first.tolist() == second.tolist() and '{"a": 1}' in tokenizer.decode(second)


def test_verls_sft_keys_act_and_those_of_rl_are_reported():
    acting = (
        "engine=megatron optim.lr=1e-5 trainer.max_ckpt_to_keep=2 engine.optimizer_offload=true"
    )
    idle = (
        "optim=megatron data.pad_mode=right actor_rollout_ref.rollout.n=4 engine.use_mbridge=true"
    )
    config = load_config(f"{acting} {idle}".split(), notices := [], SFT)
    assert (config.actor.optim.lr, config.trainer.max_actor_ckpt_to_keep) == (1e-5, 2)
    assert config.actor.megatron.optimizer_offload and config.rollout.n == 1
    reported = [key for notice in notices for key in notice.partition("): ")[2].split(", ")]
    assert sorted(reported) == sorted(each.partition("=")[0] for each in idle.split())
    with pytest.raises(InputError, match=r"^optim\.lr: "):
        load_config(["optim.lr=-1"], program=SFT)
