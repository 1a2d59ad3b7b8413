"""Runs a `hybrid3d` command as one rank, in a process of the fork server, which starts quickly."""

import sys
from functools import partial

from hybrid3d.cli import main
from tests import ranks


def _run(arguments, prepare, rank):
    if prepare:
        prepare()
    sys.argv = ["hybrid3d", *arguments]
    sys.exit(main(arguments))


def command(*arguments, prepare=None, **env):
    """Return the exit status, and all that was printed. `prepare()` runs first in that process."""
    run = ranks.Launched(1, [], partial(_run, list(map(str, arguments)), prepare), **env)
    (status,) = run.statuses()
    return status, run.output()
