"""Records the responses that a run generates: their dumps, and the samples for its report."""

from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.config.schema import Trainer
from hybrid3d.monitor.dumps import dump
from hybrid3d.monitor.kept_samples import Decode, SampleKeeper
from hybrid3d.monitor.timer import Timer
from hybrid3d.parallel_state.world import World
from hybrid3d.runs.folder import root


class ResponseLog:
    """Collects a step's responses, and writes them after it. All ranks make the same calls."""

    def __init__(self, config: Trainer, decode: Decode, timer: Timer, world: World) -> None:
        self._config = config
        self._decode = decode
        self._timer = timer
        self._world = world
        self._step_samples = SampleKeeper(root(config), "training", decode, world)
        self._held_out_samples = SampleKeeper(root(config), "validation", decode, world)
        self._batches: list[list[Trajectory]] = []

    def add(self, trajectories: list[Trajectory]) -> None:
        self._batches.append(trajectories)

    def take(self) -> list[Trajectory]:
        """Return the responses since the last call, with their groups numbered throughout."""
        taken: list[Trajectory] = []
        for trajectories in self._batches:
            first_group = taken[-1].group + 1 if taken else 0
            for each in trajectories:
                each.group += first_group
            taken += trajectories
        self._batches = []
        return taken

    def write_step(self, step: int, trajectories: list[Trajectory]) -> None:
        """Write what the config asks for of a step's responses, or raise a StepError."""
        if self._config.keep_samples:
            with self._timer("metrics"):
                self._step_samples.keep(step, trajectories)
        if folder := self._config.rollout_data_dir:
            with self._timer("dump_rollout_generations"):
                dump(folder, step, trajectories, self._decode, self._world)

    def write_validation(self, step: int, trajectories: list[Trajectory]) -> None:
        if self._config.keep_samples:
            self._held_out_samples.keep(step, trajectories)
