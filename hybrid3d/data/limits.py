"""The limits on a row's size and nesting, and parsing JSON within them."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hybrid3d.errors import InputError

MAX_ROW_SIZE = 256 * 2**20  # a character counts as one byte, and a container's item as eight
MAX_DEPTH = 100  # far deeper rows could not be pickled for the other ranks
TOO_DEEP = f"lists and objects are nested more than {MAX_DEPTH} deep"


def check_limits(where: str, row: Any) -> None:
    """Refuse a row that is too large, or nested too deeply."""
    level, size = [row], 0
    for _ in range(MAX_DEPTH + 1):
        children: list[Any] = []
        for value in level:
            if isinstance(value, (str, bytes)):
                size += len(value)
            elif isinstance(value, dict):
                children += value
                children += value.values()
            elif isinstance(value, list):
                children += value
        size += 8 * len(children)
        if size > MAX_ROW_SIZE:
            raise InputError(f"{where}: the row is larger than {MAX_ROW_SIZE // 2**20} MiB")
        if not (level := children):
            return
    raise InputError(f"{where}: {TOO_DEEP}")


@contextmanager
def json_errors(where: str) -> Iterator[None]:
    """Turn each way in which parsing JSON can fail into an error that names the place."""
    try:
        yield
    except (json.JSONDecodeError, UnicodeError) as error:
        raise InputError(f"{where}: not valid JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{where}: {TOO_DEEP}") from None
    except ValueError:  # Python's own limit, the only other cause
        digits = sys.get_int_max_str_digits()
        raise InputError(f"{where}: an integer has over {digits} digits; quote it") from None
