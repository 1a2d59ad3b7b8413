"""`hybrid3d.Session`, as a user's own program uses it."""

import ast
import inspect
import os
import re
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import hybrid3d
from hybrid3d import Sample
from hybrid3d.batch.generated import GeneratedBatch
from hybrid3d.batch.trajectory import EpisodeFacts, Reward, Segment
from hybrid3d.checkpoint.format import read_summary
from hybrid3d.config import load_config
from hybrid3d.config.programs import own_loop
from hybrid3d.errors import Disagreement, InputError
from tests import ROOT, oracle, ranks, tiny
from tests.batches import batch_of, by_hand

EXAMPLE = ROOT / "examples/own_loop.py"
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_example_has_at_most_30_lines_and_the_manual_shows_it():
    assert len(EXAMPLE.read_text().splitlines()) <= 30
    assert (
        EXAMPLE.read_text().partition("import hybrid3d\n\n\n")[2]
        in (ROOT / "docs/api.md").read_text()
    )


def test_keys_that_only_the_built_in_loop_reads_are_reported():
    keys = "actor_rollout_ref.actor.entropy_coeff=0.1", "trainer.save_freq=2", "data.seed=3"
    load_config(keys, notices := [], own_loop("train"))
    assert notices == [
        "no effect (unless your loop reads session.config): actor_rollout_ref.actor.entropy_coeff",
        "no effect (unless your program calls hybrid3d.run): trainer.save_freq",
    ]


def nodes_in(folder):
    for path in (ROOT / "hybrid3d" / folder).glob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


def members_of(kind):
    """A class's methods and fields, with those that its methods set."""
    tree = ast.parse(inspect.getsource(kind))
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    on_self = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    return on_self | set(vars(kind)) | set(inspect.get_annotations(kind))


@pytest.mark.parametrize("folder", ["ppo", "supervised"])
def test_the_built_in_trainers_use_only_what_the_manual_offers(folder):
    """It goes by name, so it finds `batch.world` whatever the variable is called."""
    manual = (ROOT / "docs/api.md").read_text()
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", manual, re.MULTILINE))
    offered = set(re.findall(r"[`.](\w+)(?=[`(.])", first_cells))
    public = (getattr(hybrid3d, name) for name in hybrid3d.__all__)
    kinds = [Reward, *filter(inspect.isclass, public)]
    members = set().union(*map(members_of, kinds)) - {"_replace"}  # of any NamedTuple
    used = set()
    for node in nodes_in(folder):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            used.add(node.attr)
    assert "forward_backward" in used
    assert (used & members) - offered == set()
    assert set(hybrid3d.__all__) <= offered


# These read keys, or load the functions that keys name and describe their errors.
FOR_KEYS = r"hybrid3d\.(config\.|imports\.choose$|errors\.describe_exception$)"


@pytest.mark.parametrize("folder", ["ppo", "supervised"])
def test_the_built_in_trainers_import_only_public_names(folder):
    imported = set()
    for node in nodes_in(folder):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {package + each.name for each in node.names}
    ours = {name for name in imported if re.match(rf"hybrid3d(?!\.{folder}\.)", name)}
    if folder == "ppo":
        ours = {name for name in ours if not re.match(FOR_KEYS, name)}
    assert ours and ours <= {f"hybrid3d.{name}" for name in hybrid3d.__all__}


def test_values_from_before_a_selection_are_refused_after_it():
    batch = batch_of(ranks.ALONE, by_hand([2, 3, 2, 3]))
    part = batch.select([1, 2, 3])
    with pytest.raises(ValueError, match="each of 3 runs, and got 4"):
        part.responses.spread(batch.scores)
    part.tokens.advantages = batch.responses.spread(batch.scores)
    with pytest.raises(ValueError, match=r"`advantages` has the shape \(10,\), not \(8,\)"):
        part.select([0])


def test_groups_that_a_selection_has_scattered_are_refused():
    batch = batch_of(ranks.ALONE, by_hand([2, 3, 2, 3]))
    assert batch.select([3, 2, 0]).groups.lengths.tolist() == [2, 1]
    with pytest.raises(ValueError, match="no longer neighbours"):
        batch.select([0, 2, 1, 3]).groups.mean(batch.scores)


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([], [], "one or more integers"),
        ([[1, 2]], [[0, 1]], "flat list"),
        ([1.0, 2.0], [0, 1], "integers"),
        ([1, 2], [0], "for each of its 2 ids"),
        ([1, 2], [0, 0.5], "a 0 or a 1"),
        ([1, 2], [1, 1], "not the first"),
        ([1, 2], [0, 0], "keep some token"),
    ],
)
def test_a_malformed_sample_is_refused(ids, mask, message):
    with pytest.raises(ValueError, match=message):
        Sample.of(ids, mask)


@pytest.mark.ranks
def test_the_example_learns_the_quickstarts_task(tmp_path):
    one_process = "trainer.n_gpus_per_node=1", f"{tiny.SHORT['pp']}=1"
    shorter = "trainer.total_training_steps=8", "data.train_batch_size=4"
    out = f"trainer.default_local_dir={tmp_path}"
    done = python(EXAMPLE, ROOT / "configs/quickstart.yaml", *one_process, *shorter, out)
    rewards = [float(x) for x in re.findall(r"step \d+: reward (\S+)", done.stdout)]
    print(f"rewards by step: {rewards}")
    assert len(rewards) == 8 and rewards[0] < 0.25 and sum(rewards[-3:]) / 3 > 0.5
    assert (tmp_path / "model_8/model.safetensors").exists()


@pytest.mark.ranks
def test_the_example_trains_alike_alone_and_resumed_under_torchrun(models, job, tmp_path):
    model = models("qwen3")
    python(EXAMPLE, *job(model, trainer__default_local_dir=tmp_path / "alone"))
    python(EXAMPLE, *job(model, steps=1))
    done = python(*TORCHRUN, "--nproc-per-node=2", EXAMPLE, *job(model, pp=2))
    assert "resumed from" in done.stdout and done.stdout.count(": reward") == 1
    alone, resumed = (
        load_file(tmp_path / f"{x}/model_2/model.safetensors") for x in ("alone", "run")
    )
    torch.testing.assert_close(resumed, alone, rtol=0, atol=1e-4)
    start = load_file(model / "model.safetensors")
    assert all((alone[name] - start[name]).abs().max() > 1e-3 for name in start)


def own_step(world, overrides):
    def loss(x):
        drift = x.responses.spread(x.responses.mean(x.log_probs - x.ref))
        return -x.score * x.log_probs - 0.1 * x.entropy + drift**2, {"drift": drift}

    with ranks.session_for(world, overrides) as session:
        gradients = {
            k: ranks.record_gradients(e) for k, e in ranks.engines(session).trained.items()
        }
        batch = session.generate()
        score = batch.responses.spread(session.score(batch)).float()
        outputs = (
            session.log_probs(batch),
            session.reference_log_probs(batch),
            session.values(batch),
        )
        critic = session.update_critic(batch, lambda x: (x.values - x.score) ** 2, score=score)
        actor = session.update(batch, loss, score=score, ref=outputs[1] - 0.5)
        ids = torch.tensor([i for k in batch.own for i in batch.trajectories[k].tokens.ids]).long()
        ids = ranks.whole(batch, ids).split(batch.lengths.tolist())
        rows = [
            (t.prompt.ids.tolist(), i.tolist(), t.score)
            for t, i in zip(batch.trajectories, ids, strict=True)
        ]
        assert session.step == 1
        return rows, ranks.whole(batch, torch.stack(outputs)), gradients, actor | critic


@pytest.mark.ranks
def test_losses_of_ones_own_have_the_gradient_of_a_plain_loop(models, job):
    settings = {"algorithm__adv_estimator": "gae", "actor__use_kl_loss": True, "pp": 2}
    overrides = job(models("llama"), actor__ppo_max_token_len_per_gpu=70, **settings)
    results, plain = ranks.run(4, own_step, overrides), oracle.Run(load_config(overrides))
    (rows, outputs, _, metrics), actor, critic = results[0], *plain.models.values()
    tokens, expected, total = sum(len(ids) for _, ids, _ in rows), [], 0
    for prompt, ids, score in rows:
        log_probs, entropy = oracle.log_probs_and_entropy(actor, prompt, ids)
        values, drift = critic(prompt, ids), (log_probs - log_probs.detach() + 0.5).mean()
        loss = (-score * log_probs - 0.1 * entropy + drift**2).sum() / tokens
        (loss + ((values - score) ** 2).sum() / tokens).backward()
        expected.append(torch.stack([log_probs, log_probs, values]).detach())
        total += loss.item()
    torch.testing.assert_close(outputs, torch.cat(expected, 1), rtol=0, atol=1e-4)
    for name, model in plain.models.items():
        want = oracle.as_stored(model, lambda parameter: parameter.grad)
        oracle.assert_same_gradients([result[2][name] for result in results], [want])
    assert (metrics["actor/loss"], metrics["actor/drift"]) == pytest.approx((total, 0.5), abs=1e-4)


def misuse(world, overrides):
    with ranks.session_for(world, overrides) as session:
        batch, before = session.generate(), ranks.weight_pieces(ranks.model(session))
        scores, plain = session.score(batch), lambda x: -x.log_probs
        for error, message, call in (
            (InputError, "use_kl_loss=true", lambda: session.reference_log_probs(batch)),
            (InputError, "critic.enable=true", lambda: session.update_critic(batch, plain)),
            (InputError, "data.val_files", session.validate),
            (ValueError, "responses.spread", lambda: session.update(batch, plain, score=scores)),
            (ValueError, "another name", lambda: session.update(batch, plain, log_probs=scores)),
            (ValueError, "`beta` has the shape", lambda: session.update(batch, plain, beta=0.1)),
            (ValueError, "call forward_backward", session.optim_step),
            (ValueError, "not trained", lambda: session.forward_backward(batch, plain, "ref")),
            (ValueError, "model must be one of", lambda: session.forward(batch, "judge")),
            (InputError, "distillation.enabled", lambda: session.teacher_log_probs(batch)),
            (ValueError, "per must be", lambda: session.forward_backward(batch, plain, per="pair")),
            (ValueError, "per group", lambda: session.forward_backward(batch, plain, per="group")),
            (ValueError, "ids outside", lambda: session.batch([Sample.of([1, 101], [0, 1])])),
            (ValueError, "neither a Sample", lambda: session.batch([[1, 2]])),
            (InputError, "given prompts, row 1", lambda: session.generate([{"text": "a"}])),
            (ValueError, "no gradient", lambda: session.update(batch, lambda x: x.weights)),
            (ValueError, "no response", lambda: session.update(batch.select([]), plain)),
            (
                ValueError,
                "one item per token",
                lambda: session.update(batch, lambda x: x.entropy.mean()),
            ),
        ):
            with pytest.raises(error, match=message):
                call()
        with pytest.raises(ValueError, match="one item per token"):
            session.update(batch, lambda x: hybrid3d.Terms(x.entropy.mean()))
        stale = batch.select([0])
        stale.tokens.old = batch.tokens.rollout_log_probs
        with pytest.raises(ValueError, match="`old` has the shape"):
            session.forward_backward(stale, plain)
        with pytest.raises(ValueError, match="trained nothing"), session.updating():
            session.forward_backward(batch, plain)
            with pytest.raises(ValueError, match="do not add up"):
                session.forward_backward(batch, plain)
            for call in session.generate, session.save, lambda: session.log_probs(batch):
                with pytest.raises(ValueError, match="must wait until the actor's update"):
                    call()
        batch.tokens.rollout_log_probs -= 1
        with pytest.raises(Disagreement):
            session.update(batch, plain)
        after = ranks.weight_pieces(ranks.model(session))
        assert all(torch.equal(a, b) for (_, a), (_, b) in zip(before, after, strict=True))
        assert session.step == 0
        batch.tokens.rollout_log_probs += 1
        better = batch.select(scores > scores.median())
        assert better.scores.tolist() == [score for score in scores if score > scores.median()]
        assert session.update(better, lambda x: (plain(x), {"own": 0.25}))["actor/own"] == 0.25


@pytest.mark.ranks
def test_misuse_is_named_and_changes_no_weight(models, job):
    ranks.run(1, misuse, job(models("llama")))


OWN_TOKENS = [  # These are five pairs, which two ranks cannot share evenly.
    [([9, 8, 7 + n, *range(20 + n, 24 + 2 * n)], 3), ([9, 8, 7 + n, 50, 51 + n], 3 + n % 2)]
    for n in range(5)
]


def pairs_of_own_tokens(session):
    return session.batch(
        [[Sample.of(ids, np.arange(len(ids)) >= at) for ids, at in pair] for pair in OWN_TOKENS]
    )


def hinge(x):
    first, second = x.responses.sum(x.log_probs).view(-1, 2).unbind(1)
    return (second - first + 1).relu(), {"gap": first - second}


def without_data(model, tmp_path, *more):
    return [
        f"model.path={model}",
        f"trainer.default_local_dir={tmp_path / 'run'}",
        *["data.max_length=64", "data.max_token_len_per_gpu=24", "trainer.logger=console"],
        *["optim.lr=1e-2", "optim.eps=1e-3", "trainer.total_training_steps=4"],
        *more,
    ]


def two_updates_in_a_step(world, overrides):
    with ranks.session_for(world, overrides, "sft") as session:
        gradients = ranks.record_gradients(ranks.model(session))
        batch = pairs_of_own_tokens(session)
        metrics = [session.evaluate(batch, hinge, per="group")]
        for _ in range(2):
            session.forward_backward(batch, hinge, per="group")
            metrics.append(session.optim_step())
        assert session.step == 0 and ranks.engines(session).replicas is None
        with pytest.raises(ValueError, match="needs vLLM"):
            session.generate()
        with pytest.raises(ValueError, match="different samples"):
            session.batch([Sample.of([1, 2], [0, 1])] * (1 + world.rank))
        with pytest.raises(ValueError, match="different samples"):
            session.batch([Sample.of([1, 2 + world.rank], [0, 1])])
        with pytest.raises(ValueError, match="different batches"):
            session.forward_backward(batch.select([2 * world.rank]), lambda x: -x.log_probs)
        for call in session.save, session.skip_step:
            with pytest.raises(ValueError, match="call finish_step"):
                call()
    return gradients, metrics


@pytest.mark.ranks
def test_a_loss_over_pairs_of_ones_own_tokens_has_a_plain_loops_gradient(models, tmp_path):
    overrides = without_data(models("llama"), tmp_path, "optim.lr_decay_style=linear")
    results = ranks.run(2, two_updates_in_a_step, overrides)
    model = oracle.load(models("llama"))
    optimizer = oracle.adamw(model, load_config(overrides, program=own_loop("sft")).actor.optim)
    gradients, logged = [], []
    for _ in range(2):
        model.zero_grad()
        sums = [
            [oracle.log_probs_and_entropy(model, ids[:at], ids[at:])[0].sum() for ids, at in pair]
            for pair in OWN_TOKENS
        ]
        gaps = torch.stack([first - second for first, second in sums])
        loss = (1 - gaps).relu().mean()
        loss.backward()
        logged.append((loss.item(), gaps.mean().item()))
        gradients.append(oracle.as_stored(model, lambda parameter: parameter.grad.clone()))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    oracle.assert_same_gradients([found for found, _ in results], gradients)
    held_out, *updates = results[1][1]
    assert (held_out["val/loss"], held_out["val/gap"]) == pytest.approx(logged[0], rel=1e-4)
    for metrics, expected in zip(updates, logged, strict=True):
        assert (metrics["train/loss"], metrics["train/gap"]) == pytest.approx(expected, rel=1e-4)
        assert metrics["train/lr"] == 1e-2, "the schedule moves only with the step"


def program_with_state(overrides, signalled_step, rank):
    with hybrid3d.Session(*overrides, command="sft") as session:

        def step():
            session.forward_backward(pairs_of_own_tokens(session), hinge, per="group")
            session.state["seen"] = [*session.state.get("seen", []), session.step]
            if session.step + 1 == signalled_step:
                os.kill(os.getpid(), signal.SIGTERM)
            return session.optim_step() | {"own/seen": torch.tensor(len(session.state["seen"]))}

        def validate():
            return session.evaluate(pairs_of_own_tokens(session), hinge, per="group")

        status = hybrid3d.run(session, step, validate)
    sys.exit(status)


@pytest.mark.ranks
def test_a_users_loop_logs_saves_on_a_signal_and_resumes_with_its_state(models, tmp_path):
    def start(name, signalled_step):
        overrides = without_data(models("llama"), tmp_path / name)
        return ranks.Launched(1, [], partial(program_with_state, overrides, signalled_step))

    start("whole", None).succeeds()
    stopped = start("parts", 2)
    assert stopped.statuses() == [128 + signal.SIGTERM], stopped.output()
    assert "resumed from" in start("parts", None).succeeds()
    whole, parts = (
        tiny.read_lines(tmp_path / f"{x}/run/metrics.jsonl") for x in ("whole", "parts")
    )
    assert [row["own/seen"] for row in parts[1:]] == [1, 2, 3, 4]
    assert [row["train/loss"] for row in parts[1:]] == [row["train/loss"] for row in whole[1:]]
    assert parts[-1]["val/loss"] == whole[-1]["val/loss"] < whole[0]["val/loss"]
    assert parts[-1]["perf/total_num_tokens"] == sum(len(x) for p in OWN_TOKENS for x, _ in p)


def program_with_uneven_steps(overrides, rank):
    with hybrid3d.Session(*overrides, command="sft") as session:

        def step():
            batch = pairs_of_own_tokens(session)
            if session.step == 0:
                session.forward_backward(batch, hinge, per="group")
                session.optim_step()
                return None
            session.update(batch, lambda x: -x.log_probs)
            return session.update(batch, lambda x: -x.log_probs)

        status = hybrid3d.run(session, step)
    sys.exit(status)


@pytest.mark.ranks
def test_every_update_is_counted_and_a_run_that_passes_its_last_step_is_saved(models, tmp_path):
    overrides = without_data(models("llama"), tmp_path)
    ranks.Launched(1, [], partial(program_with_uneven_steps, overrides)).succeeds()
    assert [row["step"] for row in tiny.read_lines(tmp_path / "run/metrics.jsonl")] == [1, 3, 5]
    assert (tmp_path / "run/global_step_5").is_dir()


def program_signalled_between_updates(overrides, rank):
    with hybrid3d.Session(*overrides) as session:

        def step():
            for first in True, False:
                session.forward_backward(session.generate(), lambda x: -x.log_probs)
                metrics = session.optim_step()
                if first:
                    os.kill(os.getpid(), signal.SIGTERM)
            return metrics

        status = hybrid3d.run(session, step)
    sys.exit(status)


@pytest.mark.ranks
def test_a_signal_waits_for_a_step_that_has_changed_weights(models, job, tmp_path):
    in_rounds = {"algorithm__filter_groups": "{enable:true,metric:seq_reward}"}
    overrides = job(models("llama"), data__gen_batch_size=1, **in_rounds)
    run = ranks.Launched(1, [], partial(program_signalled_between_updates, overrides))
    assert run.statuses() == [128 + signal.SIGTERM], run.output()
    assert read_summary(tmp_path / "run/global_step_1").models["actor"]["updates"] == 2


def step_on_own_prompts(world, overrides):
    with ranks.session_for(world, overrides) as session:
        found = {}

        def step():
            session.score(session.generate([tiny.row("first"), tiny.row("second")]))
            batch = session.generate([tiny.row("third")])
            session.score(batch)
            teacher = session.forward(batch, "teacher")
            assert torch.equal(teacher.log_probs, session.teacher_log_probs(batch))
            found["log_probs"] = ranks.whole(batch, teacher.log_probs)
            found["top_k_ids"] = ranks.whole(batch, teacher.top_k_ids.T).T
            return session.update(
                batch, lambda x: -x.other_log_probs.sum(1), other_ids=teacher.top_k_ids
            )

        assert hybrid3d.run(session, step) == 0
    return found


@pytest.mark.ranks
def test_a_users_loop_chooses_its_prompts_and_gets_a_teachers_top_k(models, job, tmp_path):
    teacher = models("qwen3", seed=1)
    overrides = job(
        models("llama"),
        steps=1,
        data__train_files=[],
        distillation__enabled=True,
        distillation__teacher_models__teacher_model__model_path=teacher,
        distillation__distillation_loss="{loss_mode:forward_kl_topk,topk:3}",
    )
    found, _ = ranks.run(2, step_on_own_prompts, overrides)
    lines = tiny.read_lines(tmp_path / "samples/1.jsonl")
    prompts = {line["uid"]: line["input"].split()[1] for line in lines}
    assert prompts == {"1-0": "first", "1-1": "second", "1-2": "third"}

    def distributions(folder):
        model, parts = oracle.load(folder), []
        for line in lines[8:]:
            logits = model(torch.tensor([line["prompt_ids"] + line["response_ids"]])).logits
            parts.append(logits[0, len(line["prompt_ids"]) - 1 : -1].log_softmax(1).detach())
        return torch.cat(parts)

    taught = distributions(teacher)
    sampled = torch.tensor([[token] for line in lines[8:] for token in line["response_ids"]])
    expected = taught.gather(1, sampled)[:, 0]
    torch.testing.assert_close(found["log_probs"], expected, rtol=0, atol=1e-4)
    assert torch.equal(found["top_k_ids"], taught.topk(3).indices)
    loss = -distributions(models("llama")).gather(1, found["top_k_ids"]).sum(1).mean()
    (metrics,) = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert metrics["actor/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["timing_s/gen"] < metrics["timing_s/step"]


def loss_of_an_episode_with_two_segments(world, overrides):
    episode = tiny.trajectory(0, [5, 6], [10, 11, 12, 20, 21, 30, 31], [1, 1, 1, 0, 0, 1, 1])
    episode.episode = EpisodeFacts(4, {}, segments=[Segment(20, 2, 2, 2)])
    with ranks.session_for(world, overrides, "sft") as session:
        batch = GeneratedBatch.of([episode], world)
        session.forward_backward(
            batch, lambda x: x.responses.spread(x.responses.mean(x.log_probs)) ** 2
        )
        return session.optim_step()["train/loss"]


@pytest.mark.ranks
def test_the_logged_loss_takes_means_over_segments_as_the_gradient_does(models, tmp_path):
    overrides = without_data(models("llama"), tmp_path)
    (logged,) = ranks.run(1, loss_of_an_episode_with_two_segments, overrides)
    model = oracle.load(models("llama"))
    first = oracle.log_probs_and_entropy(model, [5, 6], [10, 11, 12])[0].mean().item()
    second = oracle.log_probs_and_entropy(model, [20, 21], [30, 31])[0].mean().item()
    assert logged == pytest.approx((3 * first**2 + 2 * second**2) / 5, rel=1e-5)
    assert logged != pytest.approx(((3 * first + 2 * second) / 5) ** 2, rel=1e-4)
