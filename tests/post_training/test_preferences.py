"""DPO and reward models, against plain loops on transformers and against TRL's own loss."""

import ast
import json
import logging
import math
import os
import random
import shutil
import string
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from hybrid3d import cli
from hybrid3d.chat.format import ChatFormat
from hybrid3d.checkpoint.export import export
from hybrid3d.config import load_config
from hybrid3d.config.programs import PROGRAMS
from hybrid3d.data.pairs import reader_for
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from tests import ROOT, oracle, ranks, tiny
from tests.chat import real
from tests.checkpoints import stored
from tests.forked_launcher import hybrid3d

# As ChatML does, it writes a newline after the token that ends a turn.
TEMPLATE = (
    "{% for m in messages %}<bos>{{ m.role }}:{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<bos>assistant:{% endif %}"
).replace("\n", "{{ '\\n' }}")
PAIRS_PER_STEP = 5  # Neither 2 nor 3 ranks divide it, and the second step has only 2.


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def pairs(count, seed=0):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices(string.ascii_letters, k=rng.randint(1, 12)))

    rows = []
    for index in range(count):
        history = [user(text()), assistant(text())] if index % 3 == 0 else []
        start = text() if index % 2 else ""
        chosen, rejected = [assistant(start + text())], [assistant(start + text())]
        rows.append({"prompt": [*history, user(text())], "chosen": chosen, "rejected": rejected})
    return rows


TRAINING, HELD_OUT = pairs(7), pairs(3, seed=1)


@pytest.fixture
def settings(tmp_path):
    """settings(model, *more) is a command line for two steps, which validates after each."""
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    return lambda model, *more: [
        f"model.path={model}",
        f"model.custom_chat_template={tmp_path / 'template.jinja'}",
        f"data.train_files={tiny.write_rows(tmp_path / 'train.jsonl', TRAINING)}",
        f"data.val_files={tiny.write_rows(tmp_path / 'val.jsonl', HELD_OUT)}",
        f"trainer.default_local_dir={tmp_path / 'pairs'}",
        f"data.train_batch_size={PAIRS_PER_STEP}",
        *["data.shuffle=false", "data.max_length=128", "data.max_token_len_per_gpu=120"],
        *["optim.lr=1e-2", "optim.eps=1e-3", "trainer.logger=console", "trainer.test_freq=1"],
        *more,
    ]


def train(world, command, overrides):
    from hybrid3d import Session
    from hybrid3d.main_sft import run_trainer

    job = resolve(load_config(overrides, program=PROGRAMS[command]), world.size)
    with Session.for_training(job, world) as session:
        gradients = ranks.record_gradients(ranks.model(session))
        run_trainer(session)
    return gradients


def tokenizer_of(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def ids_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


def answer_log_probs(model, tokenizer, row, side):
    prompt = ids_of(tokenizer, row["prompt"], add_generation_prompt=True)
    whole = ids_of(tokenizer, row["prompt"] + row[side])
    return oracle.log_probs_and_entropy(model, prompt, whole[len(prompt) :])[0]


def plain_dpo(model, reference, tokenizer, config, row):
    """A pair's loss, and whether it is ranked right."""
    chosen, rejected = (answer_log_probs(model, tokenizer, row, s) for s in ("chosen", "rejected"))
    if config.loss_type == "simpo":
        margin = config.beta * (chosen.mean() - rejected.mean())
        return -F.logsigmoid(margin - config.simpo_gamma), margin > 0
    with torch.no_grad():
        before = [answer_log_probs(reference, tokenizer, row, s) for s in ("chosen", "rejected")]
    chosen, rejected = chosen - before[0], rejected - before[1]
    margin = chosen.sum() - rejected.sum()
    if config.loss_type == "ipo":
        return (chosen.mean() - rejected.mean() - 1 / (2 * config.beta)) ** 2, margin > 0
    return -F.logsigmoid(config.beta * margin), margin > 0


def score(model, tokenizer, messages):
    return model(torch.tensor([ids_of(tokenizer, messages)])).logits[0, 0]


def plain_bradley_terry(model, tokenizer, row):
    chosen, rejected = (
        score(model, tokenizer, row["prompt"] + row[s]) for s in ("chosen", "rejected")
    )
    return -F.logsigmoid(chosen - rejected), chosen > rejected


def assert_equals_the_plain_loop(recorded, model, of_pair, optim, run):
    def backward(rows):
        model.zero_grad()
        losses, right = map(torch.stack, zip(*map(of_pair, rows), strict=True))
        losses.mean().backward()
        gradient = oracle.as_stored(model, lambda parameter: parameter.grad.clone())
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        return gradient, [losses.mean().item(), norm.item(), right.float().mean().item()]

    def logged(row, section):
        return [row[f"{section}/{name}"] for name in ("loss", "grad_norm", "accuracy")]

    optimizer = oracle.adamw(model, optim)
    _, *metrics = tiny.read_lines(run / "metrics.jsonl")
    gradients = []
    for step, row in enumerate(metrics):
        gradient, figures = backward(TRAINING[step * PAIRS_PER_STEP :][:PAIRS_PER_STEP])
        gradients.append(gradient)
        compared = 3 if step else 2  # Before any update, rounding decides a pair's ranking.
        assert logged(row, "train")[:compared] == pytest.approx(figures[:compared], rel=1e-3)
        optimizer.step()
        assert logged(row, "val") == pytest.approx(backward(HELD_OUT)[1], rel=1e-3)
    assert len(gradients) == 2
    oracle.assert_same_gradients(recorded, gradients, 3e-4)


def with_adapters(model, folder):
    """Adapters whose B is not zero, so that A has a gradient at once."""
    torch.manual_seed(0)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder)
    return adapted


TP2_PP2 = [f"engine.{name}_model_parallel_size=2" for name in ("tensor", "pipeline")]
LAYOUTS = {  # ranks, the layout, and DPO's loss
    "1 rank": (1, [], "sigmoid"),
    "TP2.PP2": (4, TP2_PP2, "sigmoid"),
    "FSDP, DP3": (3, ["engine=fsdp", "data.use_dynamic_bsz=false"], "ipo"),
    "DP2, overlapped": (2, ["engine.overlap_param_gather=true"], "simpo"),
    "CP2": (2, ["engine.context_parallel_size=2"], "sigmoid"),
    "LoRA, DP2": (2, [], "sigmoid"),
    "LoRA, FSDP": (2, ["engine=fsdp"], "sigmoid"),
}


@pytest.mark.ranks
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dpos_loss_and_gradients_equal_a_plain_loops(layout, models, settings, tmp_path):
    size, more, loss_type = LAYOUTS[layout]
    folder = models("qwen3")
    overrides = settings(folder, f"dpo.loss_type={loss_type}", "dpo.beta=0.3", *more)
    model, reference = oracle.load(folder), oracle.load(folder)
    if "LoRA" in layout:
        model, reference = (with_adapters(x, tmp_path / "adapters") for x in (model, reference))
        overrides.append(f"model.lora_adapter_path={tmp_path / 'adapters'}")
    recorded = ranks.run(size, train, "dpo", overrides)
    config, tokenizer = load_config(overrides, program=PROGRAMS["dpo"]), tokenizer_of(folder)

    def of_pair(row):
        return plain_dpo(model, reference, tokenizer, config.dpo, row)

    assert_equals_the_plain_loop(recorded, model, of_pair, config.actor.optim, tmp_path / "pairs")


def classifier(folder, **options):
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(folder, dtype=torch.float32, **options)


@pytest.mark.ranks
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_reward_models_gradients_and_export_equal_a_plain_loops(
    layout, models, settings, tmp_path
):
    size, more, _ = LAYOUTS[layout]
    folder = models("llama", tie_word_embeddings="TP2" in layout)
    overrides = settings(folder, *more)
    model = classifier(folder, num_labels=1).eval()
    head = model.score.weight
    head.data.zero_()
    if "LoRA" in layout:
        model = with_adapters(model, tmp_path / "adapters")
        head.requires_grad_()
        overrides.append(f"model.lora_adapter_path={tmp_path / 'adapters'}")
    recorded = ranks.run(size, train, "rm", overrides)
    optim = load_config(overrides, program=PROGRAMS["rm"]).actor.optim
    tokenizer = tokenizer_of(folder)

    def of_pair(row):
        return plain_bradley_terry(model, tokenizer, row)

    assert_equals_the_plain_loop(recorded, model, of_pair, optim, tmp_path / "pairs")
    export(tmp_path / "pairs/global_step_2", tmp_path / "exported")
    exported, problems = classifier(tmp_path / "exported", output_loading_info=True)
    assert not any(problems.values())
    chats = [row["prompt"] + row["chosen"] for row in HELD_OUT]
    own_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    padded = own_tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    expected = torch.stack([score(model, tokenizer, chat) for chat in chats])
    torch.testing.assert_close(exported(**padded).logits[:, 0], expected, rtol=0, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.ranks
@pytest.mark.parametrize("command", ["dpo", "rm"])
def test_the_first_gradient_in_bf16_is_close_to_a_plain_loops(command, models, settings):
    folder = models("qwen3", **tiny.GPU_SHAPE)
    overrides = settings(folder)
    (recorded,) = ranks.run(1, train, command, overrides, gpu=True)
    tokenizer = tokenizer_of(folder)
    rows = TRAINING[:PAIRS_PER_STEP]
    if command == "dpo":
        model = oracle.load(folder)
        config = load_config(overrides, program=PROGRAMS["dpo"]).dpo
        losses = [plain_dpo(model, model, tokenizer, config, row)[0] for row in rows]
    else:
        model = classifier(folder, num_labels=1).eval()
        model.score.weight.data.zero_()
        losses = [plain_bradley_terry(model, tokenizer, row)[0] for row in rows]
    torch.stack(losses).mean().backward()
    expected = oracle.as_stored(model, lambda parameter: parameter.grad)
    print(oracle.assert_same_gradients([recorded[:1]], [expected], 0.15))


@pytest.mark.ranks
@pytest.mark.parametrize("lora", [[], ["model.lora_rank=2"]], ids=["whole", "LoRA"])
def test_a_reward_model_resumes_exactly_and_scores_in_rl(lora, models, settings, job, tmp_path):
    overrides = settings(models("llama"), "trainer.save_freq=1", *lora)
    ranks.run(1, train, "rm", overrides)
    end = tmp_path / "pairs/global_step_2"
    expected = stored(end)
    shutil.rmtree(end)
    assert len(ranks.run(1, train, "rm", overrides)[0]) == 1
    torch.testing.assert_close(stored(end), expected, rtol=0, atol=0)

    export(end, tmp_path / "exported")
    for path in end, tmp_path / "exported":
        judge = {"reward_model__enable": True, "reward_model__model__path": path}
        rl = job(models("qwen3"), steps=1, reward_model__rule_weight=0, **judge)
        ranks.run(1, ranks.just_fit, rl)
        for line in tiny.read_lines(tmp_path / "samples/1.jsonl")[::4]:
            chat = [user(line["input"].split()[1]), assistant(line["output"])]
            want = oracle.reward_model_score(tmp_path / "exported", chat)
            assert abs(want) > 1e-3 and line["score"] == pytest.approx(want, abs=1e-5)
    with pytest.raises(AssertionError, match="is a reward model, and no language model"):
        ranks.run(1, ranks.just_fit, job(end))


def trls_function(path, name, **names):
    """A function from TRL's source, whose package cannot be imported without its dependencies."""
    tree = ast.parse((real.FOLDER.parent / path).read_text())
    (node,) = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef) and x.name == name)
    code = "from __future__ import annotations\n" + ast.unparse(node)
    exec(code, names)
    return names[name]


def trls_loss(model, reference, tokenizer, rows, loss_type, beta):
    """Run the tokenization and the loss of `DPOTrainer`, with its default settings."""

    def tokenize(tokenizer, given, **options):
        if isinstance(given, str):
            return tokenizer(given)
        return tokenizer.apply_chat_template(given, **options)

    def with_fused_head(plain):
        def forward(input_ids, attention_mask, labels, **_):
            logits = plain(input_ids, attention_mask=attention_mask).logits[:, :-1]
            log_probs = -F.cross_entropy(logits.mT, labels[:, 1:], reduction="none")
            unused = dict.fromkeys(["entropy", "mean_logits"], log_probs)
            return SimpleNamespace(log_probs=log_probs, is_top1=log_probs > 0, **unused)

        forward.training = False
        return forward

    source = "trainer/dpo_trainer.py"
    tokenize_row = trls_function(
        source,
        "tokenize_fn",
        json=json,
        _tokenize=tokenize,
        is_conversational=lambda row: isinstance(row["chosen"], list),
        common_prefix_length=lambda *sequences: len(os.path.commonprefix(sequences)),
    )
    rows = [tokenize_row(row, tokenizer) for row in rows]
    sides = [(row["prompt_ids"], row[f"{s}_ids"]) for s in ("chosen", "rejected") for row in rows]
    columns = {
        "input_ids": [prompt + answer for prompt, answer in sides],
        "attention_mask": [[1] * len(prompt + answer) for prompt, answer in sides],
        "completion_mask": [[0] * len(prompt) + [1] * len(answer) for prompt, answer in sides],
    }
    inputs = {
        name: torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, values)), batch_first=True)
        for name, values in columns.items()
    }
    trainer = SimpleNamespace(
        model=with_fused_head(model),
        ref_model=with_fused_head(reference),
        beta=beta,
        loss_types=[loss_type],
        loss_weights=[1.0],
        f_divergence_type="reverse_kl",
        ld_alpha=None,
        **dict.fromkeys(["aux_loss_enabled", "precompute_ref_logps", "use_weighting"], False),
        args=SimpleNamespace(gradient_checkpointing_kwargs=None),
        accelerator=SimpleNamespace(
            device="cpu", gather=lambda x: x, gather_for_metrics=lambda x: x
        ),
        _metrics={"eval": defaultdict(list)},
        _total_train_tokens=0,
    )
    compute_loss = trls_function(
        source,
        "_compute_loss",
        torch=torch,
        F=F,
        is_peft_model=lambda _: False,
        disable_gradient_checkpointing=lambda *_: nullcontext(),
    )
    loss = compute_loss(trainer, trainer.model, inputs, False).item()
    return loss, trainer._metrics["eval"]


TRANSCRIPTS = [
    {"chosen": "Q: sky? A: It is blue", "rejected": "Q: sky? A: It is green too"},
    {"chosen": "Q: 2+2? A: 4", "rejected": "Q: 2+2? A: five"},
]


@pytest.mark.ranks
@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
def test_dpos_loss_is_trls_on_the_same_rows(loss_type, models, settings, tmp_path):
    folder = models("llama")
    held_out = tiny.write_rows(tmp_path / "mixed.jsonl", HELD_OUT + TRANSCRIPTS)
    more = f"dpo.loss_type={loss_type}", f"data.val_files={held_out}", "data.val_batch_size=2"
    ranks.run(1, train, "dpo", settings(folder, *more))
    export(tmp_path / "pairs/global_step_2", tmp_path / "exported")

    extract_prompt = trls_function("data_utils.py", "extract_prompt")
    texts = [extract_prompt(row) for row in TRANSCRIPTS]
    texts = [row | {s: row[s] + "<eos>" for s in ("chosen", "rejected")} for row in texts]
    trained, reference = oracle.load(tmp_path / "exported"), oracle.load(folder)
    rows = HELD_OUT + texts
    loss, theirs = trls_loss(trained, reference, tokenizer_of(folder), rows, loss_type, beta=0.1)
    first, *_, ours = tiny.read_lines(tmp_path / "pairs/metrics.jsonl")
    assert ours["val/loss"] == pytest.approx(loss, rel=1e-4)
    assert ours["val/loss"] != pytest.approx(first["val/loss"], rel=1e-3)
    for name, their_name in {
        "accuracy": "rewards/accuracies",
        "margin": "rewards/margins",
        "chosen_log_prob": "logps/chosen",
        "rejected_log_prob": "logps/rejected",
    }.items():
        assert [ours[f"val/{name}"]] == pytest.approx(theirs[their_name], abs=1e-4)


def count_computed_tokens(world, command, overrides):
    from hybrid3d.training.layers.heads import LogProbHead, ScalarHead

    computed = []
    for head in LogProbHead, ScalarHead:  # Padding has the id 0, as the end of a turn has.
        ranks.before(head, "forward", lambda _, __, x: computed.append(int(x.ids.count_nonzero())))
    train(world, command, overrides)
    return [count for count in computed if count]


@pytest.mark.ranks
@pytest.mark.parametrize(("command", "passes"), [("dpo", 2), ("rm", 1)])
def test_a_pairs_prompt_is_computed_once(command, passes, models, settings, tmp_path):
    row = {"prompt": "x" * 40, "chosen": "abc", "rejected": "de"}
    rows = tiny.write_rows(tmp_path / "one.jsonl", [row])
    overrides = settings(models("llama"), f"data.train_files={rows}", "data.val_files=[]")
    (computed,) = ranks.run(1, count_computed_tokens, command, overrides)
    prompt = len("_user:") + 40 + len("\n_assistant:")
    last_newlines = 2 if command == "rm" else 0  # DPO predicts nothing from them.
    assert computed == [prompt + 3 + 2 + last_newlines] * passes


@pytest.fixture
def read(tmp_path):
    """read(row, *settings) is each side of a row, with its trained text in brackets."""

    def read(row, *more, command="dpo", template=TEMPLATE):
        tokenizer = tiny.write_tokenizer(tmp_path / "tokenizer", template)
        data = load_config(more, program=PROGRAMS[command]).data
        reader = reader_for(command, data, ChatFormat(tokenizer), 101, pad_id=0)
        texts = []
        for each in reader.load([str(tiny.write_rows(tmp_path / "rows.jsonl", [row]))], -1):
            for ids, mask in each.labelled:
                pieces = zip(map(tokenizer.decode, ids), mask, strict=True)
                text = "".join(f"[{piece}]" if trained else piece for piece, trained in pieces)
                texts.append(text.replace("][", "").replace("<bos>", "").replace("\n", "|"))
        return texts

    return read


WHOLE = {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("q")], "chosen": [assistant("a")], "rejected": [assistant("b")]},
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [user("q")], "chosen": "a", "rejected": [assistant("b")]},
        WHOLE,
        WHOLE | {"prompt": "q"},
        WHOLE | {"prompt": [user("q")]},
    ],
)
def test_each_form_of_a_preference_row_gives_the_same_pair(row, read):
    assert read(row) == [f"user:q<eos>|assistant:[{x}<eos>|]" for x in "ab"]
    assert read(row, command="rm") == [f"user:q<eos>|assistant:{x}<eos>[|]" for x in "ab"]


def test_a_reward_model_is_read_at_the_last_token_that_is_no_padding(read):
    row = {"chosen": "so a", "rejected": "so bc"}
    assert read(row, command="rm") == ["so [a]", "so b[c]"]
    assert read(row) == ["so[ a<eos>]", "so[ bc<eos>]"]


def test_odd_preference_rows_are_refused_or_left_out_with_a_notice(read, caplog, monkeypatch):
    plain = {"prompt": "q", "chosen": "abcdef", "rejected": "abx"}
    other_prompt = WHOLE | {"rejected": [user("r"), assistant("b")]}
    for row, more, message in [
        ({"prompt": "q", "chosen": "a"}, [], "line 1: column 'rejected'"),
        (WHOLE | {"rejected": [user("q")]}, [], "line 1: rejected has no assistant's message"),
        (other_prompt, [], "line 1: chosen and rejected must be the assistant's answers to one"),
        ({"chosen": "a", "rejected": "b"}, [], "line 1: there is no prompt"),
        (plain, ["data.max_length=26"], r"line 1: .* over data\.max_length=26"),
        (plain, ["data.max_length=26", "data.filter_overlong_prompts=true"], "1 of 1 rows"),
        (plain, ["data.max_length=22", "data.truncation=right"], "1 of 1 rows do not fit"),
    ]:
        with pytest.raises(InputError, match=message):
            read(row, *more)
    cut = read(plain, "data.max_length=23", "data.truncation=right")
    assert cut == ["user:q<eos>|assistant:[abc]", "user:q<eos>|assistant:[abx]"]
    assert len(read(other_prompt, command="rm")) == 2
    monkeypatch.setattr(logging.getLogger("hybrid3d"), "propagate", True)
    assert read(plain | {"rejected": "abcdef", "margin": 2}) == []
    assert "are the same, so the row is left out" in caplog.text and "column margin" in caplog.text


@pytest.mark.parametrize(
    ("command", "idle"),
    [
        ("train", "dpo.beta=1"),
        ("sft", "dpo.beta=1"),
        ("rm", "dpo.beta=1"),
        ("dpo", "dpo.simpo_gamma=1"),
        ("dpo", "actor_rollout_ref.actor.loss_agg_mode=token-sum"),
        ("rm", "data.messages_key=chat"),
    ],
)
def test_a_key_of_another_command_or_loss_is_reported(command, idle):
    load_config([idle], notices := [], PROGRAMS[command])
    assert [notice.partition("): ")[2] for notice in notices] == [idle.partition("=")[0]]


def test_plan_counts_both_answers_and_only_a_reference_that_is_used(capsys):
    def seconds(command, *more):
        template = str(ROOT / f"configs/{command}.yaml")
        assert cli.main(["plan", f"--{command}", "--json", template, *more]) == 0
        found = json.loads(capsys.readouterr().out)
        assert found["fits"]
        return found["seconds"]

    dpo, sft = seconds("dpo"), seconds("sft", "data.train_batch_size=64")
    assert dpo["ref pass"] > 0 and "ref pass" not in seconds("dpo", "dpo.loss_type=simpo")
    assert dpo["actor update"] == pytest.approx(2 * sft["actor update"], rel=0.1)
    assert sft["actor update"] < seconds("rm")["actor update"] < dpo["actor update"]


@pytest.mark.ranks
@pytest.mark.parametrize(("command", "other"), [("dpo", "rm"), ("rm", "sft")])
def test_the_command_is_checked_run_and_reported_and_keeps_its_folder(
    command, other, models, settings, tmp_path
):
    overrides = settings(models("llama"))
    checked = hybrid3d("check", f"--{command}", *overrides)
    assert checked.status == 0 and "line 1, rejected, with its trained" in checked.output
    ended = hybrid3d(command, *overrides, "trainer.n_gpus_per_node=2")
    assert ended.status == 0 and "notice" not in ended.output, ended.output
    assert "held-out accuracy" in ended.output
    metrics = tiny.read_lines(tmp_path / "pairs/metrics.jsonl")
    assert metrics[1]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)
    reported = hybrid3d("report", tmp_path / "pairs")
    assert reported.status == 0 and "val/margin" in (tmp_path / "pairs/report.html").read_text()
    refused = hybrid3d(other, *overrides)
    assert refused.status == 2 and f"was saved by `hybrid3d {command}`" in refused.output
