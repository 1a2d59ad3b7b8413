"""Loads the tower of a model that also serves for text alone, if the job's data has images."""

import json
from collections.abc import Callable, Sequence
from itertools import count

from hybrid3d.config import Config
from hybrid3d.config.copies import with_resolved
from hybrid3d.data.image_search import has_images
from hybrid3d.data.images import RowImages
from hybrid3d.job.roles import Reader, read_role
from hybrid3d.job.vision import TOWER_KEY
from hybrid3d.parallel_state.environment import Place
from hybrid3d.parallel_state.store import connect, share_answer

ImageSearch = Callable[[Sequence[str], RowImages], bool]

_searches = count()  # A user's process may start again, on files that have changed.


def any_has_images(names: Sequence[str], reader: RowImages) -> bool:
    return any(has_images(name, reader) for name in names)


def search_on_rank0(place: Place, timeout_s: int, names: Sequence[str], reader: RowImages) -> bool:
    """Give all ranks the answer of rank 0, which alone must see the data files."""
    store = connect(place, timeout_s)
    topic = f"images/{next(_searches)}"
    answer = share_answer(
        store, topic, place.rank == 0, lambda: json.dumps(any_has_images(names, reader))
    )
    return bool(json.loads(answer))


def with_tower_for_data(
    config: Config, read: Reader, search: ImageSearch = any_has_images
) -> Config:
    """Return the config with `load_vision_tower` on, if the data decides and has images."""
    if config.model.load_vision_tower is not None:
        return config
    model = read_role(config, "actor", read)[1]
    if not model.vision or model.family.made_for_images or model.head == "reward":
        return config
    names = [*config.data.train_files, *config.data.val_files]
    if not search(names, RowImages.of(config, None, None)):
        return config
    return with_resolved(config, {TOWER_KEY: True})
