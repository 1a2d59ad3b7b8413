"""The limits on a config's size, and how an error quotes a value of any size."""

from typing import Any

from hybrid3d.masking import mask

# On the text of a config.
MAX_FILE_BYTES = 2**20
MAX_FILES = 64  # read through `defaults` lists
MAX_VALUES = 10_000  # in one file or override, with YAML's aliases expanded
MAX_DEPTH = 32  # of a dotted key, of nested lists and dicts, and of `${}`
MAX_KEY_LENGTH = 1000
MAX_TEXT_LENGTH = 4096  # of a name or a path
MAX_DIGITS = 100
MAX_EXPANDED_VALUES = 100_000  # in the whole config, with `${}` expanded
MAX_EXPANDED_CHARACTERS = 2**22
MAX_REFERENCE_CHARACTERS = 2**17  # in all `${}`, each counted whenever it is evaluated

# On the values of keys.
MAX_PROMPTS = 2**20  # in a batch
MAX_RESPONSES = 2**24  # in a batch
MAX_GROUP_SIZE = 2**16
MAX_LORA_RANK, MAX_TOP_K = 4096, 1024
MAX_TOKENS = 2**24  # in a sequence
MAX_RANKS = 2**14
MAX_PROCESSES = 1024  # on a node
MAX_COUNT = 10**10  # of steps, epochs, rows and the like, where users write 999999999 for "never"
MAX_SEED = 2**64 - 1

# On error messages.
MAX_UNKNOWN_KEYS = 20
MAX_QUOTED_LENGTH = 200
MAX_MESSAGE_LENGTH = 1000


def shorten(value: Any, length: int = MAX_QUOTED_LENGTH) -> str:
    """Return the value as text, with its middle left out if it is longer than `length`."""
    text = mask(str(value))
    return text if len(text) <= length else f"{text[: length // 2]}...{text[-length // 2 :]}"
