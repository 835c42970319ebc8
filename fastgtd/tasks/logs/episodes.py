"""Where a log's episodes end, and how."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from pyarrow import compute

from fastgtd.errors import InputError


def flagged_ends(flags: Mapping[str, np.ndarray], n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that terminate and those that are truncated, from any of `terminated`, `truncated` and `done`."""
    never = np.zeros(n_rows, bool)
    done, truncated = flags.get("done", never), flags.get("truncated", never)
    # Gym's `done` is also true at a time limit.
    terminated = flags.get("terminated", done & ~truncated)
    if "done" not in flags:
        return terminated, truncated
    if "truncated" not in flags:
        truncated = done & ~terminated
    if (disagrees := (terminated & ~done) | (done & ~terminated & ~truncated)).any():
        raise InputError(
            f"`done` and `terminated` disagree in row {np.argmax(disagrees)}. "
            "Keep whichever is right, and drop the other."
        )
    return terminated, truncated


def unflagged_ends(episode: pa.Array, has_ended: np.ndarray) -> tuple[np.ndarray, str]:
    """The rows after which the episode changes though it has not ended, and words on any that later goes on."""
    number = compute.dictionary_encode(episode).indices.to_numpy()
    is_left = np.append(number[1:] != number[:-1], False) & ~has_ended
    last_row = np.zeros(number.max() + 1, int)
    np.maximum.at(last_row, number, np.arange(len(number)))
    left = np.flatnonzero(is_left)
    resumed = left[last_row[number[left]] > left]
    if not len(resumed):
        return is_left, ""
    return is_left, f"Episode {episode[resumed[0]]} breaks off after row {resumed[0]} and comes back later"
