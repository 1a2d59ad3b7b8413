"""`hybrid3d.Session`, as a user's own program uses it."""

import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from hybrid3d.config import load_config
from hybrid3d.config.programs import OWN_LOOP
from hybrid3d.errors import Disagreement, InputError
from hybrid3d.job.job import resolve
from tests import ROOT, oracle, ranks, tiny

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
    load_config(keys, notices := [], OWN_LOOP)
    reason = "no effect (unless your loop reads session.config)"
    assert notices == [f"{reason}: actor_rollout_ref.actor.entropy_coeff, trainer.save_freq"]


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


def session_for(world, overrides):
    from hybrid3d import Session

    return Session.for_training(resolve(load_config(overrides), world.size), world)


def own_step(world, overrides):
    def loss(x):
        drift = x.responses.spread(x.responses.mean(x.log_probs - x.ref))
        return -x.score * x.log_probs - 0.1 * x.entropy + drift**2, {"drift": drift}

    with session_for(world, overrides) as session:
        gradients = {k: ranks.record_gradients(e) for k, e in session.engines.trained.items()}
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
    with session_for(world, overrides) as session:
        batch, before = session.generate(), ranks.weight_pieces(session.engines.trained["actor"])
        scores, plain = session.score(batch), lambda x: -x.log_probs
        for error, message, call in (
            (InputError, "use_kl_loss=true", lambda: session.reference_log_probs(batch)),
            (InputError, "critic.enable=true", lambda: session.update_critic(batch, plain)),
            (InputError, "data.val_files", session.validate),
            (ValueError, "responses.spread", lambda: session.update(batch, plain, score=scores)),
            (ValueError, "another name", lambda: session.update(batch, plain, log_probs=scores)),
            (ValueError, "`beta` has the shape", lambda: session.update(batch, plain, beta=0.1)),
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
        batch.tokens.rollout_log_probs -= 1
        with pytest.raises(Disagreement):
            session.update(batch, plain)
        after = ranks.weight_pieces(session.engines.trained["actor"])
        assert all(torch.equal(a, b) for (_, a), (_, b) in zip(before, after, strict=True))
        assert session.step == 0
        batch.tokens.rollout_log_probs += 1
        better = batch.select(scores > scores.median())
        assert better.scores.tolist() == [score for score in scores if score > scores.median()]
        assert session.update(better, lambda x: (plain(x), {"own": 0.25}))["actor/own"] == 0.25


@pytest.mark.ranks
def test_misuse_is_named_and_changes_no_weight(models, job):
    ranks.run(1, misuse, job(models("llama")))
