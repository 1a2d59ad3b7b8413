import pytest

from tests.vision import tiny_vlm


@pytest.fixture(scope="session")
def vlms(tmp_path_factory):
    """vlms("qwen3_vl", hidden_size=64, ...) is the folder of a tiny model with its processor."""
    made = {}

    def make(family, **changes):
        key = repr((family, changes))
        if key not in made:
            made[key] = tiny_vlm.write_model(tmp_path_factory.mktemp(family), family, **changes)
        return made[key]

    return make
