"""Reads the name of a data set on the Hugging Face Hub. Only a name with the prefix is one."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from hybrid3d.errors import InputError

PREFIX = "hf://"
NAME = re.compile(
    r"hf://datasets/(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[^/:]+))?"
    r"(/(?P<path>[^:]*)|:((?P<subset>[^/:]+)/)?(?P<split>[^/:]+))?"
)


class HubName(NamedTuple):
    repository: str
    revision: str | None
    path: str  # of a file, of a folder or with wildcards; if it is empty, the split counts
    subset: str | None
    split: str
    says_which_rows: bool  # whether the user has written a path or a split


def is_on_the_hub(name: str) -> bool:
    return name.startswith(PREFIX)


def parse_hub_name(name: str) -> HubName:
    found = NAME.fullmatch(name)
    if not found or ".." in name.split("/"):
        raise InputError(
            f"{name}: expected hf://datasets/OWNER/NAME, then any @REVISION, and then "
            ":SPLIT, :SUBSET/SPLIT or /PATH"
        )
    path = (found["path"] or "").strip("/")
    return HubName(
        repository=found["repository"],
        revision=found["revision"] and unquote(found["revision"]),
        path=path,
        subset=found["subset"],
        split=found["split"] or "train",
        says_which_rows=bool(path or found["split"]),
    )
