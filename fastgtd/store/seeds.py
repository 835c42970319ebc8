"""Sets of seeds, held as the sorted edges of their ranges: start, stop, start, stop, …"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

NONE = np.zeros(0, np.int64)
Shard = tuple[int, int]  # from 0, and out of how many


def edges_of(seeds: np.ndarray) -> np.ndarray:
    if seeds[-1] - seeds[0] == len(seeds) - 1:
        return np.array([seeds[0], seeds[-1] + 1])
    breaks = np.flatnonzero(np.diff(seeds) != 1)
    return np.column_stack([seeds[np.r_[0, breaks + 1]], seeds[np.r_[breaks, -1]] + 1]).ravel()


def seeds_of(edges: Sequence[int] | np.ndarray) -> np.ndarray:
    if len(edges) == 2:
        return np.arange(*edges)
    starts, stops = np.asarray(edges).reshape(-1, 2).T
    counts = stops - starts
    return np.arange(counts.sum()) + np.repeat(stops - np.cumsum(counts), counts)


def among(seeds: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.searchsorted(edges, seeds, side="right") % 2 == 1


def missing_runs(
    groups: Sequence[Sequence[str]], seeds: np.ndarray, stored: Mapping[str, np.ndarray], shard: Shard = (0, 1)
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Rectangles of a shard's runs that are not stored: a group's number, some of its settings, and seeds.

    Each shard takes an even slice of every group, whatever is stored, so shards need no coordinator.
    """
    (index, count), dealt = shard, 0
    for number, ids in enumerate(groups):
        runs = len(ids) * len(seeds)
        # The runs left over go to the next shards in turn.
        shares = runs // count + ((np.arange(count) - dealt) % count < runs % count)
        low, dealt = int(shares[:index].sum()), dealt + runs
        first, last = (-((np.arange(len(ids)) - bound) // len(ids)) for bound in (low, low + int(shares[index])))
        alike: dict[tuple[int, int, int], list[int]] = {}
        for setting, (config_id, start, stop) in enumerate(zip(ids, first.tolist(), last.tolist())):
            alike.setdefault((start, stop, id(stored.get(config_id, NONE))), []).append(setting)
        for (start, stop, _), settings in alike.items():
            wanted = seeds[start:stop]
            wanted = wanted[~among(wanted, stored.get(ids[settings[0]], NONE))]
            if len(wanted):
                yield number, np.array(settings), wanted
