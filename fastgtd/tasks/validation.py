"""Turn a user's arrays into a task's, or say what is wrong with them."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from fastgtd.errors import InputError
from fastgtd.tasks.dynamics import Outcomes

MOST_STATES = MOST_FEATURES = 1_000_000
MOST_OUTCOMES = 20_000_000
MOST_FEATURE_ENTRIES = 200_000_000
# Wide enough for probabilities that were saved in single precision.
SUM_TOLERANCE = 1e-6
# Rows of features: a NumPy array, or SciPy's compressed sparse rows.
Rows = Any


def require_size(states: int = 0, outcomes: int = 0, features: int = 0, feature_entries: int = 0) -> None:
    for what, size, limit in (
        ("states", states, MOST_STATES),
        ("outcomes", outcomes, MOST_OUTCOMES),
        ("features", features, MOST_FEATURES),
        ("stored feature values", feature_entries, MOST_FEATURE_ENTRIES),
    ):
        if size > limit:
            raise InputError(f"This task would have {size:,} {what}, and the limit is {limit:,}. Make it smaller.")


def floats(name: str, value: Any, *shapes: tuple[int, ...]) -> np.ndarray:
    """A copy of `value` as floats, in one of `shapes` if any are given."""
    try:
        array = np.array(value, dtype=float)
        array += 0.0  # so that −0 is 0
    except (TypeError, ValueError):
        raise InputError(f"`{name}` must be numbers, in rows of equal length.") from None
    if shapes and array.shape not in shapes:
        wanted = " or ".join(str(shape) if shape else "one number" for shape in dict.fromkeys(shapes))
        raise InputError(f"`{name}` has shape {array.shape}, where this task needs {wanted}.")
    return array


def numbers(name: str, value: Any, *shapes: tuple[int, ...]) -> np.ndarray:
    """The same, and all finite."""
    return finite(name, floats(name, value, *shapes))


def finite(name: str, array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise InputError(f"`{name}` holds a NaN or an infinity. Replace it with a finite number.")
    return array


def within(name: str, array: np.ndarray, low: float, high: float) -> np.ndarray:
    if array.size and (array.min() < low or (high < np.inf and array.max() > high)):
        outside = array[(array < low) | (array > high)]
        raise InputError(f"`{name}` holds {outside[0]:g}, where it must lie between {low:g} and {high:g}.")
    return array


def _divisors(name: str, totals: np.ndarray, axes: tuple[str, ...], advice: str = "") -> np.ndarray | None:
    """What makes sums that are nearly 1 exactly so.

    Those that are right to rounding keep their bits, so that a task rebuilt from its own arrays is itself.
    """
    gaps = abs(totals - 1)
    if (largest := gaps.max(initial=0)) > SUM_TOLERANCE:
        index = np.unravel_index(np.argmax(gaps > SUM_TOLERANCE), totals.shape)
        place = " and ".join(f"{axis} {at}" for axis, at in zip(axes[len(axes) - totals.ndim :], index))
        raise InputError(
            f"The probabilities of `{name}`{' for ' * bool(place)}{place} sum to {totals[index]:.7g}. "
            f"Make them sum to 1{advice}."
        )
    return np.where(gaps > 1e-14, totals, 1) if largest > 1e-14 else None


def probabilities(name: str, value: Any, *shapes: tuple[int, ...], advice: str = "") -> np.ndarray:
    array = within(name, numbers(name, value, *shapes), 0, np.inf)
    divisors = _divisors(name, array.sum(axis=-1), ("policy", "state"), advice)
    return array if divisors is None else array / divisors[..., None]


def spread(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A view that cannot be written. A sweep may make thousands of small tasks, and `np.broadcast_to` is slow."""
    if array.ndim == 0:
        view = np.ndarray(shape, array.dtype, array, strides=(0,) * len(shape))
    else:
        view = array.reshape(shape) if array.size == math.prod(shape) else np.broadcast_to(array, shape)
    view.flags.writeable = False
    return view


def one_hot(name: str, chosen: np.ndarray, n_actions: int) -> np.ndarray:
    """The policy that takes the `chosen` action in each state."""
    if (wrong := ~np.isin(chosen, range(n_actions))).any():
        raise InputError(
            f"`{name}` lists an action for each state, and {chosen[wrong][0]:g} is none of 0 to {n_actions - 1}. "
            "Correct it, or give probabilities as [states, actions]."
        )
    return 1.0 * (chosen[:, None] == np.arange(n_actions))


def policy(name: str, value: Any, allowed: np.ndarray, may_be_several: bool = False) -> np.ndarray:
    """As [policy, state, action]."""
    array, (states, actions) = floats(name, value), allowed.shape
    if array.shape == (states,) and states != actions:
        array = one_hot(name, array, actions)
    shape = (len(array) if array.ndim == 3 and may_be_several else 1, states, actions)
    advice = f", or write each state's action as np.eye({actions})[actions]" * (array.shape == (states,))
    array = probabilities(name, array, allowed.shape, (actions,), (states,), *[shape] * may_be_several, advice=advice)
    array = spread(array, shape).copy()
    if (barred := (array > 0) & ~allowed).any():
        _, state, action = np.argwhere(barred)[0]
        raise InputError(
            f"`{name}` takes action {action} in state {state}, where it is not available. Give it 0 there."
        )
    array.flags.writeable = False
    return array


def action_mask(available: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    if available is None:
        return None
    mask = numbers("available", available, shape)
    if not np.isin(mask, (0, 1)).all():
        raise InputError("`available` must be true or false, or 1 or 0, for each state and action.")
    if not mask.any(axis=1).all():
        raise InputError(
            f"State {np.argmin(mask.any(axis=1))} has no available action. If episodes end there, give it one that "
            "stays there with no reward."
        )
    return mask > 0


def _whole_numbers(name: str, column: Any, length: int) -> np.ndarray:
    is_whole = isinstance(column, np.ndarray) and column.dtype.kind == "i" and column.shape == (length,)
    array = column if is_whole else numbers(name, column, (length,))
    if not is_whole and (fractional := array % 1 != 0).any():
        raise InputError(f"`{name}` holds {array[fractional][0]:.17g}. Number the states and actions 0, 1, 2, …")
    return within(name, array, 0, np.inf)


def _dense_table(transitions: Any) -> np.ndarray:
    advice = "For P[a, s, s′], or a list of one matrix for each action, use fastgtd.from_toolbox."
    is_list = isinstance(transitions, list | tuple) or getattr(transitions, "dtype", None) == np.dtype(object)
    if is_list and any(map(sparse.issparse, transitions)):
        raise InputError(f"`transitions` is a list of sparse matrices, and must be P[s, a, s′] or Outcomes. {advice}")
    table = numbers("transitions", transitions)
    if table.ndim != 3 or table.shape[0] != table.shape[2] or not table.size:
        advice = advice if table.ndim == 3 and table.shape[1] == table.shape[2] else ""
        raise InputError(
            f"`transitions` has shape {table.shape}, and must be [states, actions, states]. {advice}".strip()
        )
    return table


def listed_outcomes(transitions: Any, available: Any) -> tuple[Outcomes, tuple[int, int], np.ndarray | None]:
    """The outcomes in `transitions`, the numbers of states and actions, and the mask of those that are available.

    An action that is not available may have any outcomes or none, and they get probability 0.
    """
    if isinstance(transitions, Outcomes):
        probability = numbers("probability", transitions.probability)
        if probability.ndim != 1 or not probability.size:
            raise InputError("Each column of Outcomes must be a list, with one entry for each outcome.")
        state, action, next_state = (
            _whole_numbers(name, getattr(transitions, name), len(probability))
            for name in ("state", "action", "next_state")
        )
        shape = int(max(state.max(), next_state.max())) + 1, int(action.max()) + 1
        if available is not None and (mask := numbers("available", available)).ndim == 2:
            shape = shape[0], max(shape[1], mask.shape[1])
    else:
        table = _dense_table(transitions)
        state, action, next_state = np.nonzero(table)
        shape, probability = (table.shape[0], table.shape[1]), table[state, action, next_state]
    require_size(states=shape[0], outcomes=max(len(state), shape[0] * shape[1]))
    within("transitions", probability, 0, np.inf)
    # Half the memory, and the limits keep every product of these in range.
    state, action, next_state = (each.astype(np.int32) for each in (state, action, next_state))
    totals = np.bincount(state * shape[1] + action, probability, shape[0] * shape[1]).reshape(shape)
    if (available := action_mask(available, shape)) is not None:
        probability, totals = probability * available[state, action], np.where(available, totals, 1)
    advice = ". A terminal state leads to itself, and `available` rules out an action" * (not totals.all())
    if (divisors := _divisors("transitions", totals, ("state", "action"), advice)) is not None:
        probability /= divisors[state, action]
    return Outcomes(state, action, probability, next_state), shape, available


def feature_rows(features: Any, n_states: int, n_actions: int) -> tuple[Rows, bool]:
    """A row for each state, or each state and action; and which of the two it is.

    The rows are sparse if there are many features and few active, however they were given.
    """
    if features is None:
        features = sparse.eye_array(n_states)
    if sparse.issparse(features):
        rows = sparse.csr_array(features, dtype=float, copy=True)
        rows.sum_duplicates()
        rows.eliminate_zeros()
        numbers("features", rows.data)
        by_action = n_actions > 1 and rows.shape[0] == n_states * n_actions
        shape = (n_states, n_actions, rows.shape[1]) if by_action else rows.shape
    else:
        rows = numbers("features", features)
        shape, by_action = rows.shape, rows.ndim == 3
    if shape[:-1] not in ((n_states,), (n_states, n_actions)) or not shape[-1]:
        raise InputError(
            f"`features` has shape {shape}, where this task needs ({n_states}, d) or ({n_states}, {n_actions}, d)."
        )
    rows = rows.reshape(-1, shape[-1])
    active = most_active(rows) if shape[-1] > 32 else shape[-1]
    is_sparse = 8 * active <= shape[-1]
    require_size(features=shape[-1], feature_entries=rows.shape[0] * (active if is_sparse else shape[-1]))
    return sparse.csr_array(rows) if is_sparse else dense(rows), by_action


def most_active(rows: Rows) -> int:
    return max(1, int((rows != 0).sum(axis=1).max()))


def dense(matrix: Rows) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix
