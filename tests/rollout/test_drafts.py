"""Drafts inside the real vLLM: they change no sample, and they are made only where they pay."""

from itertools import cycle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.commands.bench.workloads import AGENT_LOOPS
from hybrid3d.job.decoding import max_pass_rows, pass_widths
from hybrid3d.models.families import read_model_spec
from hybrid3d.planner.kv_cache import cache_bytes_for
from hybrid3d.rollout import drafts
from hybrid3d.rollout.drafts import DraftPolicy, History, RoutedWeights, tokens_per_pass
from tests import oracle, ranks, tiny

DRAFTS = "actor_rollout_ref.rollout.speculative_tokens"
STOP_IDS = 0, 1
SAMPLINGS = (0.0, 1.0), (0.7, 1.0), (1.0, 0.8)  # temperature and top-p
PROMPT_TOKENS, RESPONSE_TOKENS = 60, 90


def requests_at(temperature, top_p, seeds):
    """Groups of three. The first has no stop tokens, and runs to the end of the model's length."""
    rng, requests = np.random.default_rng(0), []
    for length in PROMPT_TOKENS, 2, 40, 17, 33, 5:
        prompt = rng.integers(8, 100, length)
        for limit in RESPONSE_TOKENS, RESPONSE_TOKENS, 37:
            seed = seeds + len(requests)
            request = tiny.request(prompt, limit, seed, temperature, top_p=top_p)
            if length < PROMPT_TOKENS:
                request.sampling = request.sampling._replace(stop_token_ids=STOP_IDS)
            requests.append(request)
    return requests


def sample_with_and_without_drafts(world, overrides):
    """The width changes from burst to burst.

    A random model repeats nothing, so the drafts are right because the responses without drafts,
    and others with other seeds, are in the history.
    """
    with ranks.trainer_for(world, overrides) as trainer, ranks.manager(trainer.session):
        engine, results = ranks.generation_engine(trainer.session), []
        drafter = engine.internals.scheduler.drafter
        for temperature, top_p in SAMPLINGS:
            drafter.choose_width = lambda *_: 1
            ranks.generate(engine, requests_at(temperature, top_p, 100), temperature)
            plain = ranks.generate(engine, requests_at(temperature, top_p, 0), temperature)
            engine.take_metrics()
            widths = cycle([4, 2, 1, 6, 6, 4])
            drafter.choose_width = lambda *_, widths=widths: next(widths)
            drafted = ranks.generate(engine, requests_at(temperature, top_p, 0), temperature)
            results.append((plain, drafted, engine.take_metrics()))
        return results


def drafting_job(job, folder, **changes):
    return job(
        folder,
        data__max_prompt_length=PROMPT_TOKENS,
        data__max_response_length=RESPONSE_TOKENS,
        rollout__speculative_tokens=5,
        rollout__decode_steps=3,
        rollout__ignore_eos=True,
        rollout__max_num_seqs=7,
        **changes,
    )


@pytest.mark.ranks
@pytest.mark.parametrize(
    "family, tp, preempting", [("qwen3", 1, True), ("qwen2", 2, False), ("gpt_oss", 1, True)]
)
def test_the_same_seeds_give_the_same_samples_with_drafts(family, tp, preempting, models, job):
    folder = models(family, max_position_embeddings=256)
    changes = {"gen_tp": tp}
    if preempting:
        small = cache_bytes_for(read_model_spec(folder), 1, 4, 2, 150)
        changes["rollout__engine_kwargs__vllm__kv_cache_memory_bytes"] = small
    results, *_ = ranks.run(
        tp, sample_with_and_without_drafts, drafting_job(job, folder, **changes)
    )
    for plain, drafted, metrics in results:
        for want, found in zip(plain, drafted, strict=True):
            assert found.tokens.ids.tolist() == want.tokens.ids.tolist()
            assert found.finish_reason == want.finish_reason
            np.testing.assert_allclose(found.tokens.log_probs, want.tokens.log_probs, atol=1e-4)
        assert 0.2 < metrics["rollout/spec_accept_rate"] < 1
        assert metrics["rollout/spec_accept_length"] > 1.5
        assert (metrics["rollout/preemptions"] > 0) == preempting
    endings = {(each.finish_reason, len(each.all_ids)) for _, some, _ in results for each in some}
    assert ("length", PROMPT_TOKENS + RESPONSE_TOKENS) in endings
    assert sum(reason == "stop" for reason, _ in endings) > 5


def always_draft(session):
    if drafter := ranks.generation_engine(session).internals.scheduler.drafter:
        drafter.choose_width = lambda *_: 4


def play_episodes(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        always_draft(trainer.session)
        batch = trainer.session.generate()
        metrics = ranks.generation_engine(trainer.session).take_metrics()
        return [each.tokens for each in batch.trajectories], metrics


@pytest.mark.ranks
def test_episodes_with_stop_strings_are_the_same_with_drafts(models, job):
    """At a low temperature a random model repeats itself."""
    overrides = job(
        models("llama", max_position_embeddings=1024),
        data__train_batch_size=2,
        data__max_response_length=720,
        rollout__n=2,
        rollout__temperature=0.2,
        rollout__stop="[e,Q]",
        rollout__decode_steps=2,
        rollout__agent__agent_loop_config_path=AGENT_LOOPS,
        rollout__agent__default_agent_loop="reviser",
        rollout__agent__on_failure="stop",
    )
    ((plain, by_default),) = ranks.run(1, play_episodes, overrides)
    ((drafted, metrics),) = ranks.run(1, play_episodes, [*overrides, f"{DRAFTS}=3"])
    assert "rollout/spec_accept_length" not in by_default, "a CPU drafts only if it is asked to"
    assert metrics["rollout/spec_accept_length"] > 1.05
    assert min(each.mask.sum() for each in plain) < 3 * 180
    for want, found in zip(plain, drafted, strict=True):
        assert found.ids.tolist() == want.ids.tolist()
        np.testing.assert_allclose(found.log_probs, want.log_probs, atol=5e-4)


def train_with_drafts(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        always_draft(trainer.session)
        ranks.loop(trainer).fit()


@pytest.mark.ranks
def test_partial_rollouts_with_drafts_have_the_trainers_log_probs(models, job, tmp_path):
    overrides = job(
        models("llama", generation={"eos_token_id": [0, 1, 2]}),
        steps=4,
        data__max_response_length=70,
        rollout__decode_steps=2,
        trainer__v1__trainer_mode="colocate_async",
    )
    ranks.run(1, train_with_drafts, [*overrides, f"{DRAFTS}=3"])
    steps = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert max(step["training/off_policy/trajectory_spans/max"] for step in steps) > 1
    assert max(step["rollout/spec_accept_rate"] for step in steps) > 0
    assert max(step.get("rollout/logprob_diff_max", 0) for step in steps) < 1e-3


@pytest.mark.ranks
@pytest.mark.gpu
@pytest.mark.parametrize("family, head_dim", [("qwen3", 128), ("qwen2", 64)])
def test_drafts_in_cuda_graphs_have_transformers_log_probs(family, head_dim, models, job):
    shape = tiny.GPU_SHAPE | {"head_dim": head_dim, "max_position_embeddings": 256}
    folder = models(family, **shape)
    (results,) = ranks.run(1, sample_with_and_without_drafts, drafting_job(job, folder), gpu=True)
    model = oracle.load(folder)
    _, drafted, metrics = results[0]
    assert metrics["rollout/spec_accept_length"] > 1.2
    for each in drafted:
        ids = each.prompt_ids.tolist(), each.tokens.ids.tolist()
        want = oracle.log_probs_and_entropy(model, *ids)[0]
        torch.testing.assert_close(torch.tensor(each.tokens.log_probs), want, rtol=0, atol=0.2)


def qwen3_policy(device="cuda"):
    """It has the sizes of Qwen3-1.7B, and expects drafts to be right four times in ten."""
    return DraftPolicy(
        pass_widths(7), weights=1_700_000_000, cached_per_token=57_344, device=device
    )


def widths_chosen(policy, requests, tokens_each):
    return [policy.choose(requests, requests * tokens_each, 2048) for _ in range(1000)]


def test_the_tail_and_long_contexts_get_drafts_and_many_short_sequences_get_none():
    assert set(widths_chosen(qwen3_policy(), 2, 300)) == {4}
    assert set(widths_chosen(qwen3_policy(), 100, 4000)) == {4}
    assert set(widths_chosen(qwen3_policy(), 100, 300)) == {2}
    assert widths_chosen(qwen3_policy(), 1024, 100).count(1) > 990
    assert widths_chosen(qwen3_policy("cpu"), 8, 300).count(1) > 990


def test_a_few_sequences_get_no_drafts_if_those_would_read_more_experts():
    """The sizes are those of Qwen3-30B-A3B. At 64 sequences, nearly every expert is read anyway."""
    experts = RoutedWeights(29_000_000_000, 8 / 128)
    policy = DraftPolicy(pass_widths(7), 1_500_000_000, 49_152, "cuda", experts)
    assert widths_chosen(policy, 4, 300).count(1) > 950
    assert min(widths_chosen(policy, 64, 300)) > 1


def test_drafts_stop_when_they_are_wrong_and_come_back_when_they_are_right():
    policy = qwen3_policy()
    policy.observe(4, passes=20_000, tokens=20_000)
    assert 900 < widths_chosen(policy, 8, 2000).count(1) < 1000
    for _ in range(100):
        if (width := policy.choose(8, 16_000, 512)) > 1:
            policy.observe(width, passes=128, tokens=128 * width)
    assert policy.choose(8, 16_000, 512) == 8


def test_a_lone_sequence_whose_drafts_all_fail_stops_drafting_within_five_bursts():
    policy = qwen3_policy()
    for _ in range(5):
        if (width := policy.choose(1, 300, 2048)) > 1:
            policy.observe(width, passes=16, tokens=16)
    assert widths_chosen(policy, 1, 300).count(1) > 900


@pytest.mark.parametrize("width", [2, 4, 8])
def test_the_chance_of_a_right_draft_is_found_from_the_tokens_of_many_passes(width):
    right = np.random.default_rng(0).random((50_000, width - 1)) < 0.7
    tokens = len(right) + right.cumprod(1).sum()
    policy = qwen3_policy()
    policy.observe(width, len(right), tokens)
    assert policy.chance == pytest.approx(0.7, abs=0.01)
    assert tokens_per_pass(0.7, width) == pytest.approx(tokens / len(right), rel=0.01)


@given(st.integers(1, 3000), st.integers(0, 7), st.floats(0, 1), st.data())
def test_no_choice_has_more_rows_than_were_planned_for(max_sequences, tokens, chance, data):
    policy = DraftPolicy(pass_widths(tokens), weights=10**9, cached_per_token=10**5, device="cuda")
    policy.chance = chance
    requests = data.draw(st.integers(1, max_sequences))
    max_rows = max_pass_rows(max_sequences, tokens)
    width = policy.choose(requests, requests * data.draw(st.integers(1, 10**5)), max_rows)
    assert width <= 1 + tokens and requests * width <= max_rows


def test_the_history_drops_a_prompts_oldest_response_and_then_the_oldest_prompt(monkeypatch):
    monkeypatch.setattr(drafts, "HISTORY_RESPONSES", 2)
    monkeypatch.setattr(drafts, "HISTORY_TOKENS", 10)
    history = History()
    for scope, length in (1, 1), (2, 3), (1, 2), (1, 4):
        history.add(scope, np.zeros(length))
    assert [len(ids) for ids in history.get(1)] == [2, 4] and len(history.get(2)) == 1
    history.add(3, np.zeros(2))
    assert not history.get(2) and history.get(1) and history.get(3)
