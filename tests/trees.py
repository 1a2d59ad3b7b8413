"""Random samples that begin alike, and training on them."""

import torch
from hypothesis import strategies as st

from hybrid3d.batch.sample import Sample, as_tree
from tests import oracle, ranks


def random_tree(rng, size, longest=9, words=range(21, 24)):
    """The ids and the mask of each sequence. Each goes on from some place in an earlier one."""
    sequences = []
    for _ in range(size):
        start = rng.choice(sequences)[0] if sequences else []
        start = start[: rng.randint(len(start) // 3, len(start))]
        ids = start + rng.choices(words, k=rng.randint(0 if len(start) > 1 else 2, longest))
        trained = rng.randint(1, len(ids) - 1)
        mask = [
            int(at == trained or (at > trained and rng.random() < 0.6)) for at in range(len(ids))
        ]
        sequences.append((ids, mask))
    return sequences


@st.composite
def trees(draw):
    sequences = random_tree(draw(st.randoms()), draw(st.integers(1, 7)))
    return as_tree([Sample.of(*each) for each in sequences])


def weighted(x):
    return -x.log_probs * (1 + x.entropy)


def train_on(world, overrides, groups):
    with ranks.session_for(world, overrides, "sft") as session:
        gradients = ranks.record_gradients(ranks.model(session))
        samples = [[Sample.of(*each) for each in group] for group in groups]
        session.forward_backward(session.batch(samples), weighted)
        session.optim_step()
        return gradients, session.parts.learners["actor"].take_work()


LAYOUTS = {
    "1 rank": (1, []),
    "TP2.PP2": (
        4,
        ["engine.tensor_model_parallel_size=2", "engine.pipeline_model_parallel_size=2"],
    ),
    "CP2": (2, ["engine.context_parallel_size=2"]),
    "FSDP": (2, ["engine.strategy=fsdp2"]),
}


def settings_for(folder, out, layout, budget):
    size, own = LAYOUTS[layout]
    common = [f"model.path={folder}", f"trainer.default_local_dir={out}", "trainer.logger=console"]
    common += ["data.max_length=256", "trainer.total_training_steps=1"]
    return size, [*common, f"data.max_token_len_per_gpu={budget}", *own]


def assert_gradients_of_one_by_one(results, model, outputs, masks, tolerance=1e-4):
    losses = [
        (-log_probs * (1 + entropy))[torch.tensor(mask[1:]) > 0]
        for (log_probs, entropy), mask in zip(outputs, masks, strict=True)
    ]
    torch.cat(losses).mean().backward()
    expected = oracle.as_stored(model, lambda parameter: parameter.grad)
    oracle.assert_same_gradients([gradients for gradients, _ in results], [expected], tolerance)
