"""Scores a run's dumps again with the `Scorer` of training, and prints what has changed."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

from hybrid3d import display, progress
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.chat.files import actors_chat_format
from hybrid3d.chat.format import ChatFormat
from hybrid3d.commands.rescore.comparison import Change, Comparison
from hybrid3d.commands.rescore.dumps import (
    Dumped,
    Rows,
    as_trajectory,
    dump_files,
    number,
    read_dump,
)
from hybrid3d.commands.rescore.settings import read_config
from hybrid3d.config import Config
from hybrid3d.data.images import RowImages
from hybrid3d.data.reasoning_gym import gym_files
from hybrid3d.errors import InputError
from hybrid3d.job.roles import read_model, read_role
from hybrid3d.job.vision import actors_processor
from hybrid3d.masking import mask_data
from hybrid3d.monitor.console import send_logs_to_console
from hybrid3d.monitor.dumps import without_nan
from hybrid3d.parallel_state.world import World
from hybrid3d.rewards.pool import RewardPool
from hybrid3d.rewards.responses import ResponseReader
from hybrid3d.rewards.scoring import Scorer
from hybrid3d.runs.folder import dump_folder
from hybrid3d.terminal import printable
from hybrid3d.vision.pack import ImagePack

# Each kind of dump, with the keys of its folder and of its rows.
KINDS = {
    "training": ("rollout_data_dir", "train_files"),
    "validation": ("validation_data_dir", "val_files"),
}


class DumpFile(NamedTuple):
    kind: str
    path: Path
    rows: Rows


class DumpedScores:
    """Stands for the reward model, with the scores that it gave in the run."""

    def __init__(self, dumped: dict[Trajectory, Dumped]) -> None:
        self._dumped = dumped

    def score(self, trajectories: Sequence[Trajectory]) -> list[float]:
        responses = [self._dumped[each] for each in trajectories]
        for response in responses:
            if "rm_score" not in response.first:
                raise InputError(f"{response.where} has no rm_score, and rescore runs no model")
        return [number(response.first["rm_score"]) for response in responses]


class Rescorer:
    """Scores one dump at a time."""

    def __init__(self, config: Config, pool: RewardPool, chat: ChatFormat) -> None:
        self._config = config
        self._pool = pool
        self._reader = ResponseReader(chat)
        with progress.phase("importing the reward function"):
            pool.wait_until_ready()

    def groups(self, responses: list[Dumped], rows: Rows) -> Iterator[list[Change]]:
        """Yield the responses to each prompt, with their new scores."""
        dumped: dict[Trajectory, Dumped] = {}
        for group, (_, members) in enumerate(groupby(responses, lambda each: each.first["uid"])):
            dumped |= {as_trajectory(each, group, rows): each for each in members}
        self._refuse_lost_images(dumped)
        config = self._config
        model = DumpedScores(dumped) if config.reward.reward_model.enable else None
        alone = World(0, 1, 1, torch.device("cpu"), 1, timedelta(0), None)
        scorer = Scorer(config, self._pool, model, self._reader.read, alone)
        scorer.begin(list(dumped))
        scorer.finish(list(dumped))
        for _, group_members in groupby(dumped, lambda each: each.group):
            yield [_change(dumped[each], each) for each in group_members]

    def _refuse_lost_images(self, dumped: dict[Trajectory, Dumped]) -> None:
        if not any("images" in each.fields for each in self._pool.needs):
            return
        for trajectory, each in dumped.items():
            if not each.scored_itself and each.has_other_images(trajectory.prompt):
                raise InputError(
                    f"{each.where}: the reward takes `images`, but dumps do not keep those that "
                    "an episode was given"
                )


def _change(old: Dumped, new: Trajectory) -> Change:
    return Change(old.where, old.first, old.score, new.score, new.reward.logged)


def rescore(
    run: Path, overrides: Sequence[str], steps: range, examples: int, out: Path | None
) -> int:
    """Print how the overrides, and any edit of the reward's code, change the run's scores."""
    send_logs_to_console(0)
    config = read_config(run, overrides)
    paths = _find_dumps(run, config, steps)
    comparison = Comparison(examples)
    with ExitStack() as resources:
        resources.enter_context(display.showing("rescoring"))
        pool = resources.enter_context(closing(RewardPool(config, 1)))
        folder, model = read_role(config, "actor", read_model)
        chat = actors_chat_format(folder, config, actors_processor(config, folder, model))
        rescorer = Rescorer(config, pool, chat)
        images = RowImages.of(config, chat.processor, resources.enter_context(closing(ImagePack())))
        files = _with_rows(paths, config, images)
        if any(needs.columns for needs in pool.needs):
            prompts = (prompt for rows in {file.rows for file in files} for prompt in rows.prompts)
            pool.check_columns({name for prompt in prompts for name in prompt.columns})
        scores_file = resources.enter_context(_open_new(out)) if out else None
        shown = resources.enter_context(progress.phase(unit="dumps", total=len(files)))
        for kind, path, rows in shown.counting(files):
            responses = read_dump(path)
            scorable = [each for each in responses if each.can_be_scored]
            comparison.left_out += len(responses) - len(scorable)
            comparison.scored_themselves += sum(each.scored_itself for each in scorable)
            for group in rescorer.groups(scorable, rows):
                comparison.add_group(kind, group)
                if scores_file:
                    scores_file.writelines(_line(kind, change) for change in group)
    print(printable("\n".join(comparison.lines())))
    return 0


def _find_dumps(run: Path, config: Config, steps: range) -> list[tuple[str, Path]]:
    files = []
    for kind, (folder_key, _) in KINDS.items():
        if folder := dump_folder(run, config.trainer, folder_key):
            files += [(kind, path) for path in dump_files(folder, steps)]
    if not files:
        raise InputError(
            f"{run} has no dumps of those steps. A run writes them if trainer.rollout_data_dir or "
            "trainer.validation_data_dir is set; if they have moved, give their folder in that key"
        )
    return files


def _with_rows(paths: list[tuple[str, Path]], config: Config, images: RowImages) -> list[DumpFile]:
    generated = gym_files(config.rollout.agent)
    rows = {kind: Rows(config.data, key, generated, images) for kind, (_, key) in KINDS.items()}
    return [DumpFile(kind, path, rows[kind]) for kind, path in paths]


def _open_new(path: Path) -> TextIO:
    try:
        return path.expanduser().open("x")
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}") from error


def _line(kind: str, change: Change) -> str:
    fields = {name: change.record.get(name) for name in ("step", "uid", "row", "data_source")}
    fields |= {"kind": kind, "where": change.where, "before": change.before, "after": change.after}
    fields["details"] = dict(change.logged)
    return json.dumps(mask_data(without_nan(fields))) + "\n"
