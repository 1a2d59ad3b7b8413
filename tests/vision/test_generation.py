"""Images inside the real vLLM: its prefix cache, preemption, drafts and interrupted turns."""

from itertools import cycle

import numpy as np
import pytest
import torch

from hybrid3d.models.families import read_model_spec
from hybrid3d.planner.kv_cache import cache_bytes_for
from hybrid3d.vision.tower import Tower
from tests import ranks, tiny
from tests.vision import oracle, tiny_vlm

pytestmark = pytest.mark.ranks

LENGTH = 60
GROUP = 3


def requests_for(prompts):
    turns = []
    for prompt in prompts:
        for _ in range(GROUP):
            turns.append(tiny.request(prompt.ids, LENGTH, seed=len(turns)))
            turns[-1].images = prompt.images
    return turns


def sample_in_a_small_cache(world, overrides):
    """Samples twice, so that drafts are right, and interrupts the second time."""
    with ranks.trainer_for(world, overrides) as trainer, ranks.manager(trainer.session):
        engine = ranks.generation_engine(trainer.session)
        prompts = trainer.session.next_rows()
        if drafter := engine.internals.scheduler.drafter:
            widths = cycle([4, 2, 1])
            drafter.choose_width = lambda *_: next(widths)
        whole = ranks.generate(engine, requests_for(prompts))
        interrupted = requests_for(prompts)
        with engine.generating(1.0, 0):
            for turn in interrupted:
                engine.submit(turn)
            for _ in range(8):
                engine.step()
        lengths = [turn.length for turn in interrupted]
        ranks.generate(engine, [turn for turn in interrupted if not turn.finish_reason])
        return whole + interrupted, lengths, engine.take_metrics()


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "family, fused", [("qwen3_vl", True), ("qwen2_5_vl", False), ("gemma3", False)]
)
def test_log_probs_hold_through_preemption_drafts_and_interruption(
    family, fused, gpu, vlms, tmp_path
):
    folder = vlms(family, **tiny_vlm.gpu_shape(family) if gpu else {})
    size = cache_bytes_for(read_model_spec(folder), 1, 2 if gpu else 4, 2, 160)
    overrides = tiny_vlm.overrides(
        folder,
        tmp_path,
        data__max_prompt_length=100,
        data__max_response_length=LENGTH,
        rollout__ignore_eos=True,
        rollout__fused_decode=fused,
        rollout__speculative_tokens=3 * fused,
        rollout__decode_steps=3,
        rollout__max_num_batched_tokens=23,
        rollout__max_num_seqs=12,
        rollout__engine_kwargs__vllm__kv_cache_memory_bytes=size,
    )
    ((turns, lengths, metrics),) = ranks.run(1, sample_in_a_small_cache, overrides, gpu=gpu)
    assert metrics["rollout/preemptions"] > 0
    assert any(0 < length < LENGTH for length in lengths)
    assert (metrics["rollout/fused_decode_share"] > 0.5) == fused
    assert (metrics.get("rollout/spec_accept_rate", 0) > 0) == fused
    assert any(tiny_vlm.IMAGE_TOKEN in turn.tokens.ids for turn in turns)
    assert np.array_equal(turns[0].prompt_ids, turns[GROUP].prompt_ids)

    model = oracle.load(folder)
    rows = tiny.read_lines(tmp_path / "pictures.jsonl")[:4]
    inputs = [oracle.processed(folder, oracle.messages_of(row)) for row in rows]
    for number, turn in enumerate(turns):
        ids, pixels = inputs[number // GROUP % 4]
        want, _ = oracle.log_probs_and_entropy(model, ids, turn.tokens.ids.tolist(), pixels)
        found = torch.from_numpy(turn.tokens.log_probs)
        torch.testing.assert_close(found, want, rtol=0, atol=0.15 if gpu else 1e-4)


def count_work(world, overrides):
    """The images that went through any tower, and those that were decoded, in one step."""
    encoded = []
    decoded = []
    ranks.before(Tower, "forward", lambda _, images: encoded.extend(images))
    with ranks.trainer_for(world, overrides) as trainer:
        ranks.before(trainer.session.parts.chat.processor, "pixels", decoded.append)
        ranks.loop(trainer).fit()
    return len(encoded), len(decoded)


@pytest.mark.parametrize("frozen, passes", [(False, 3), (True, 1)], ids=["trained", "frozen"])
def test_a_groups_image_is_decoded_once_and_encoded_once_in_a_pass(frozen, passes, vlms, tmp_path):
    """The passes are generation, the reference's and the update."""
    overrides = tiny_vlm.overrides(
        vlms("qwen2_5_vl"),
        tmp_path,
        steps=1,
        actor__use_kl_loss=True,
        actor__freeze_vision_tower=frozen,
    )
    assert ranks.run(1, count_work, overrides) == [(4 * passes, 4)]
