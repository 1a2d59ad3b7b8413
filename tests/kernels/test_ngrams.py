"""The lookup table's kernels and twins, against a dict. Without a GPU, Triton interprets."""

import numpy as np
import pytest
import torch

from hybrid3d.kernels.decode import ngrams, step

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, as hashes overflow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SUFFIX_LENGTHS = 6, 3, 2, 1
WAYS = {
    "kernel": (ngrams.learn, ngrams.draft, DEVICE),
    "twin": (step.learn_torch, step.draft_torch, "cpu"),
}


def continued(seen, scope, text, count):
    text = list(text)
    for _ in range(count):
        keys = [(scope, *text[-length:]) for length in SUFFIX_LENGTHS]
        text.append(next((seen[key] for key in keys if key in seen), 0))
    return text[-count:]


@pytest.mark.parametrize("way", WAYS)
def test_a_draft_is_what_last_followed_the_longest_known_suffix_in_its_scope(way):
    learn, draft, device = WAYS[way]
    rng = np.random.default_rng(0)
    texts = rng.choice([1, 2, 3, 7, 262_143], (3, 300))
    scopes = np.array([5, 5, 9]) << 24
    table, seen = torch.zeros(2**ngrams.SLOT_BITS, dtype=torch.int64, device=device), {}

    def tensor(values, dtype=torch.int64):
        return torch.tensor(np.array(values), dtype=dtype, device=device)

    for time, spans in (1, [(2, 0, 140), (0, 3, 300)]), (301, [(1, 20, 60), (2, 140, 140)]):
        rows, starts, ends = np.array(spans).T
        fields = map(tensor, (rows, scopes[rows], starts, ends))
        learn(table, tensor(texts, torch.int32), ngrams.Spans(*fields), 300, time)
        for row, start, end in spans:
            for place in range(start, end):
                for length in SUFFIX_LENGTHS:
                    if place >= length:
                        seen[scopes[row], *texts[row, place - length : place]] = texts[row, place]

    asked = np.stack([texts[row, at : at + 12] for row in range(3) for at in range(5, 280, 40)])
    asked[0, :8] = 44  # No text has this token.
    asked_scopes = scopes.repeat(len(asked) // 3)
    ends = 6 + np.arange(len(asked)) % 3
    found = tensor(asked, torch.int32)
    draft(table, found, tensor(asked_scopes), tensor(ends), 4)
    for text, scope, end, drafted in zip(asked, asked_scopes, ends, found.tolist(), strict=True):
        want = text.tolist()
        want[end : end + 4] = continued(seen, scope, text[:end], 4)
        assert drafted == want
