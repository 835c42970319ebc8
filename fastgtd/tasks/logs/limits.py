"""How large a log may be. It is held in memory."""

from fastgtd.errors import InputError
from fastgtd.tasks.validation import MOST_FEATURE_ENTRIES, MOST_FEATURES

MOST_BYTES = 8_000_000_000
MOST_NUMBERS = 1_000_000_000
# A kernel holds both x and x_next, and gives every row the room of the fullest.
MOST_ACTIVE_ENTRIES = MOST_FEATURE_ENTRIES // 2


def require_size(file_bytes: int = 0, numbers: int = 0, features: int = 0, rows: int = 0, active: int = 1) -> None:
    for what, size, limit in (
        ("bytes", file_bytes, MOST_BYTES),
        ("numbers", numbers, MOST_NUMBERS),
        ("features", features, MOST_FEATURES),
        (f"entries ({rows:,} rows, with up to {active:,} active features)", rows * active, MOST_ACTIVE_ENTRIES),
    ):
        if size > limit:
            raise InputError(f"The log has {size:,} {what}, and the limit is {limit:,}. Use fewer rows or features.")
