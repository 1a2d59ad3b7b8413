"""Delete a run's old checkpoints, and nothing that another program has put into their folders."""

import logging
from pathlib import Path
from typing import Any

from hybrid3d.runs.best import best_of_each_scoring
from hybrid3d.runs.folder import CONFIG, PRUNED, SUMMARY, checkpoints, read_record, remove
from hybrid3d.runs.reading import keeping_readers_out

log = logging.getLogger(__name__)


def prune(folder: Path, keep: int, only_timed: bool = False) -> None:
    """Delete the checkpoints that `expendable` lists. One that is being read is left for later."""
    for checkpoint in expendable(folder, keep, only_timed):
        if checkpoint.is_symlink():
            checkpoint.unlink()
            continue
        with keeping_readers_out(checkpoint) as unread:
            doomed = _withdraw(checkpoint) if unread else []
        for path in doomed:  # NFS cannot delete a folder while the locked file in it is open.
            remove(path)


def expendable(folder: Path, keep: int, only_timed: bool = False) -> list[Path]:
    """List a run's checkpoints but the last `keep`, and the best under each of its scorings.

    With `only_timed`, only those that were saved by the clock count. A checkpoint of another
    command or of other starting weights than the latest is never listed.
    """
    saved = checkpoints(folder)
    summaries = {step: read_record(path / SUMMARY) for step, path in saved.items()}
    latest = summaries[max(saved)] if saved else {}
    steps = [step for step in saved if _of_one_experiment(summaries[step], latest)]
    if only_timed:
        steps = [step for step in steps if summaries[step].get("timed")]
    best = {each.step for each in best_of_each_scoring(folder).values()}
    older = steps[: max(0, len(steps) - keep)]
    return [saved[step] for step in older if step not in best]


def _of_one_experiment(summary: dict[str, Any], latest: dict[str, Any]) -> bool:
    return summary.get("origin") in (None, latest.get("origin"))


def _withdraw(checkpoint: Path) -> list[Path]:
    """Make a folder cease to be a checkpoint in one step, and return what is then to be deleted.

    A half-deleted checkpoint is thus never loaded. Other programs' files stay where they are.
    """
    written = _written_files(checkpoint)
    foreign = {path for path in checkpoint.rglob("*") if _is_leaf(path)} - written
    if not foreign:
        return [checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.old"))]
    note = "This checkpoint has been pruned. The files that hybrid3d did not write are kept.\n"
    (checkpoint / PRUNED).write_text(note)
    log.info(f"pruned {checkpoint}, but for the files that were added to it")
    shared = {folder for path in foreign for folder in path.parents}
    inside = (folder for folder in shared if folder.is_relative_to(checkpoint))
    children = (path for folder in inside for path in folder.iterdir())
    kept = foreign | shared | {checkpoint / PRUNED}
    return [path for path in children if path not in kept]


def _is_leaf(path: Path) -> bool:
    return path.is_symlink() or not path.is_dir()


def _written_files(checkpoint: Path) -> set[Path]:
    """Return the files that a checkpoint's own records say were saved with it."""
    summary = read_record(checkpoint / SUMMARY)
    files = {checkpoint / SUMMARY, checkpoint / CONFIG}
    for name in (summary.get("rollouts") or {}).get("crc32", {}):
        files.add(checkpoint / "rollouts" / name)
    for role in summary.get("models", {}):
        folder = checkpoint / role
        names = read_record(folder / "index.json").get("crc32", {})
        files |= {folder / name for name in ["index.json", *names]}
        if not any(name.startswith("huggingface/") for name in names):  # They are optional.
            files |= {p for p in folder.glob("huggingface/*") if p.suffix != ".safetensors"}
    return files
