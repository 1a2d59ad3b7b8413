"""What vLLM samples, in whole runs."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hybrid3d.errors import RunError
from tests import oracle, ranks, tiny

pytestmark = pytest.mark.ranks


def run(size, overrides, out, steps=2):
    ranks.run(size, ranks.just_fit, overrides)
    samples = [tiny.read_lines(out / f"samples/{step + 1}.jsonl") for step in range(steps)]
    return samples, tiny.read_lines(out / "run/metrics.jsonl")


def word_ranks(folder, samples):
    """For each sampled token, how many the model found more likely."""
    model, found = oracle.load(folder), []
    for s in samples:
        ids = torch.tensor([s["prompt_ids"] + s["response_ids"]])
        logits = model(ids).logits[0, len(s["prompt_ids"]) - 1 : -1]
        chosen = logits.gather(1, torch.tensor(s["response_ids"])[:, None])
        found += (logits > chosen).sum(1).tolist()
    return found


@pytest.mark.parametrize("truncation", [{}, {"rollout__top_p": 0.8, "rollout__top_k": 5}])
def test_both_sides_agree_under_temperature_and_truncation(truncation, models, job, tmp_path):
    folder = models("llama")
    samples, metrics = run(1, job(folder, rollout__temperature=0.6, **truncation), tmp_path)
    assert max(row["rollout/logprob_diff_max"] for row in metrics) < 1e-4
    assert (max(word_ranks(folder, samples[0])) < 5) == bool(truncation)


def test_sampling_ignores_the_models_generation_config(models, job, tmp_path):
    opinionated = {"repetition_penalty": 1.3, "top_k": 2, "temperature": 0.1, "max_new_tokens": 2}
    folders = models("llama"), models("llama", generation=opinionated)
    plain, other = (run(1, job(folder), tmp_path)[0] for folder in folders)
    assert plain == other
    assert max(word_ranks(folders[1], other[0])) > 10


def test_each_response_has_a_random_stream_of_its_own(models, job, tmp_path):
    prompts = tiny.write_rows(tmp_path / "one.jsonl", [tiny.row("a")])

    def responses(size, seed):
        settings = {"data__train_files": prompts, "data__train_batch_size": 1, "data__seed": seed}
        settings |= {"rollout__n": 8, "rollout__ignore_eos": True, "data__max_response_length": 16}
        samples, _ = run(size, job(models("llama"), actor__optim__lr=0, **settings), tmp_path)
        return [tuple(s["response_ids"]) for step in samples for s in step]

    first = responses(2, seed=1)
    assert len(set(first)) == 16
    assert {len(ids) for ids in first} == {16}
    assert responses(2, seed=1) == responses(1, seed=1) == first
    assert not set(responses(2, seed=2)) & set(first)


def test_an_id_that_the_tokenizer_lacks(models, job, tmp_path):
    folder = shutil.copytree(models("llama", vocab_size=128), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][120] *= 20
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    samples, metrics = run(1, job(folder), tmp_path)
    assert sum(s["response_ids"].count(120) for s in samples[0]) > 10
    assert max(row["rollout/logprob_diff_max"] for row in metrics) < 1e-4


def test_responses_end_at_their_first_stop_token_or_at_the_limit(models, job, tmp_path):
    """The pad id is an EOS, and stands inside every prompt."""
    prompts = tiny.write_rows(tmp_path / "pads.jsonl", [tiny.row(f"a<eos>{i}") for i in range(16)])
    overrides = job(models("llama"), data__train_files=prompts, data__train_batch_size=16, steps=1)
    (samples,), (metrics,) = run(1, overrides, tmp_path, steps=1)
    responses = [s["response_ids"] for s in samples]
    stopped = [ids for ids in responses if ids[-1] in tiny.STOP_IDS]
    assert all(0 in s["prompt_ids"] for s in samples)
    assert not any(set(ids[:-1]) & set(tiny.STOP_IDS) for ids in responses)
    assert {len(ids) for ids in responses if ids not in stopped} == {12}
    assert len({ids[-1] for ids in stopped}) > 1 and any(ids[-1] == 0 for ids in stopped)
    model = oracle.load(models("llama"))
    entropies = [
        oracle.log_probs_and_entropy(model, s["prompt_ids"], s["response_ids"])[1] for s in samples
    ]
    assert metrics["actor/entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-5)


def misplace_a_weight(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        before = ranks.weight_pieces(ranks.model(trainer.session))
        model = ranks.generation_engine(trainer.session).internals.model.model
        model.layers[1].mlp.down_proj.weight.data = model.layers[2].mlp.down_proj.weight.data
        with pytest.raises(RunError, match="logprob_tolerance"):
            ranks.loop(trainer).fit()
        after = ranks.weight_pieces(ranks.model(trainer.session))
        assert all(torch.equal(a, b) for (_, a), (_, b) in zip(before, after, strict=True))


@pytest.mark.parametrize("prompts_per_update", [4, 2])
def test_a_misplaced_weight_stops_the_run_before_any_update(prompts_per_update, models, job):
    ranks.run(
        1, misplace_a_weight, job(models("llama"), actor__ppo_mini_batch_size=prompts_per_update)
    )


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_bursts_and_preemption_change_no_sample(gpu, models, job):
    model = models("llama", **tiny.GPU_SHAPE if gpu else {})
    blocks = 16 * (2 * 4 * 2 * 64 * 2 if gpu else 2 * 3 * 2 * 16 * 4)  # bytes
    settings = {"data__max_response_length": 40, "rollout__max_num_seqs": 12, "rollout__n": 8}
    tight = {
        "rollout__engine_kwargs__vllm__kv_cache_memory_bytes": 14 * blocks,
        "rollout__max_num_batched_tokens": 16,
    }
    (runs,) = ranks.run(1, sample_with_each_burst, job(model, **settings, **tight), gpu=gpu)
    (runs[2:],) = ranks.run(1, sample_with_each_burst, job(model, **settings), gpu=gpu)
    (_, tight_passes), _, (plain, plain_passes), (_, burst_passes) = runs
    assert burst_passes < 0.6 * plain_passes < tight_passes
    reference = oracle.load(model)
    for samples, _ in runs:
        same = [
            s.tokens.ids.tolist() == p.tokens.ids.tolist()
            for s, p in zip(samples, plain, strict=True)
        ]
        assert sum(same) >= (16 if gpu else 32)  # bf16 rounds differently in other batches
        for s in samples:
            want = oracle.log_probs_and_entropy(
                reference, s.prompt.ids.tolist(), s.tokens.ids.tolist()
            )[0]
            assert (torch.tensor(s.tokens.log_probs) - want).abs().max() < (0.15 if gpu else 1e-4)


def sample_with_each_burst(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        scheduler, prompts, runs = (
            ranks.generation_engine(trainer.session).internals.scheduler,
            trainer.session.next_rows(),
            [],
        )
        for steps in 1, 8:
            scheduler.set_burst(steps)
            before = scheduler.current_step
            ranks.repeat_the_seeds(trainer.session)
            runs.append(
                (trainer.session.generate(prompts).trajectories, scheduler.current_step - before)
            )
        return runs


def sample_from_a_queue(world, overrides, limits):
    """Plainly, and then in bursts and batches: the responses, and each pass's new requests."""
    from hybrid3d.rollout.vllm import bursts

    with ranks.trainer_for(world, overrides) as trainer, ranks.manager(trainer.session):
        rollout, runs = ranks.generation_engine(trainer.session), []
        scheduler, schedule = rollout.internals.scheduler, rollout.internals.scheduler.schedule

        def counting(*arguments):
            started.append(len((step := schedule(*arguments)).scheduled_new_reqs))
            return step

        scheduler.schedule = counting
        for steps, share in (1, 0), (8, bursts.REFILL_SHARE):
            scheduler.set_burst(steps)
            bursts.REFILL_SHARE, started = share, []
            requests = [tiny.request(range(8, 11 + i % 5), n, i) for i, n in enumerate(limits)]
            runs.append(([each.tokens for each in ranks.generate(rollout, requests)], started))
        return runs


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_queued_requests_of_unequal_limits_start_in_batches_and_keep_their_bursts(gpu, models, job):
    model, limits = models("llama", **tiny.GPU_SHAPE if gpu else {}), [*range(150, 30, -1)]
    settings = {"rollout__ignore_eos": True, "rollout__max_num_seqs": 48}
    overrides = job(model, data__max_prompt_length=7, data__max_response_length=150, **settings)
    (runs,) = ranks.run(
        1, sample_from_a_queue, [*overrides, "data.truncation=left"], limits, gpu=gpu
    )
    (plain, plain_passes), (found, passes) = runs
    print([f"{len(each)} passes, {np.count_nonzero(each)} with a start" for _, each in runs])
    assert np.count_nonzero(passes) < 0.4 * np.count_nonzero(plain_passes)
    assert len(passes) < 0.3 * len(plain_passes)
    assert [len(r.ids) for r in found] == [len(r.log_probs) for r in found] == limits
    pairs = [(a, b) for a, b in zip(plain, found, strict=True) if (a.ids == b.ids).all()]
    assert len(pairs) >= (10 if gpu else len(limits))  # bf16 rounds differently in other batches
    assert max(abs(a.log_probs - b.log_probs).max() for a, b in pairs) < (0.15 if gpu else 1e-4)


def passes_left_to_the_switch(world, overrides):
    """For lone requests: the response's length, and the tokens of each pass that ends after it."""
    with ranks.trainer_for(world, overrides) as trainer:
        rollout, found = ranks.generation_engine(trainer.session), []
        scheduler = rollout.internals.scheduler
        update = scheduler.update_from_output

        def noting(step, output):
            ended.append(step.total_num_scheduled_tokens)
            return update(step, output)

        scheduler.update_from_output = noting
        for seed in range(4):
            with ranks.manager(trainer.session):
                ended = []
                (response,) = ranks.generate(rollout, [tiny.request(range(8, 12), 200, seed)])
                ended = []
            found.append((response.length, ended))
        return found


def test_a_burst_past_the_last_stop_token_counts_as_generation_and_not_as_the_switch(models, job):
    overrides = job(models("llama"), data__max_response_length=200)
    (found,) = ranks.run(1, passes_left_to_the_switch, overrides)
    assert any(2 < length < 150 for length, _ in found)
    assert not any(sum(tokens) for _, tokens in found), found


def test_max_model_len_cuts_only_the_responses_to_long_prompts(models, job, tmp_path):
    rows = [tiny.row("a" * length) for length in (1, 20)]
    settings = {"data__train_files": tiny.write_rows(tmp_path / "own.jsonl", rows), "steps": 1}
    settings |= {"data__train_batch_size": 2, "data__shuffle": False, "rollout__ignore_eos": True}
    settings |= {"data__max_prompt_length": 32, "rollout__max_model_len": 33}
    (samples,), _ = run(1, job(models("llama"), **settings), tmp_path, steps=1)
    short, *_, long = [(len(s["prompt_ids"]), len(s["response_ids"])) for s in samples]
    assert short[1] == 12 > long[1] and sum(long) == 33


def test_a_row_can_lower_its_samples_limits(models, job, tmp_path):
    rows = [tiny.row("a", max_response_length=limit) for limit in (3, [1, 99, 5], None)]
    settings = {"data__train_files": tiny.write_rows(tmp_path / "own.jsonl", rows), "steps": 1}
    settings |= {"data__train_batch_size": 3, "data__shuffle": False, "rollout__ignore_eos": True}
    (samples,), _ = run(1, job(models("llama"), **settings), tmp_path, steps=1)
    assert [len(s["response_ids"]) for s in samples] == [3, 3, 3, 3, 1, 12, 5, 1, 12, 12, 12, 12]
