import os

import pytest
import torch
import transformers
from hypothesis import settings

from tests import tiny

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
torch.set_num_threads(1)  # The oracle's tensors are tiny, and its threads would spin on busy cores.
transformers.logging.disable_progress_bar()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models("qwen2", hidden_size=64, ...) is the folder of a tiny random model."""
    made = {}

    def make(family, **changes):
        key = repr((family, changes))
        if key not in made:
            made[key] = tiny.write_model(tmp_path_factory.mktemp(family), family, **changes)
        return made[key]

    return make


@pytest.fixture
def job(tmp_path):
    """job(model, **changes) is the overrides of a small GRPO run that writes into tmp_path."""
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", 40)
    return lambda model, **changes: tiny.overrides(model, prompts, tmp_path, **changes)
