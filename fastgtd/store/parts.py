"""A part is the result of one unit of work: some settings × some seeds, stored as one Parquet file."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from fastgtd.digests import digest, digest_bytes
from fastgtd.store.headers import Header
from fastgtd.store.sealing import UNREADABLE, is_intact, write_sealed
from fastgtd.store.seeds import NONE, among, edges_of, seeds_of

HEADER, HEADER_CHECKSUM = b"fastgtd", b"fastgtd.header_checksum"


@dataclass(eq=False)
class Part:
    header: Header
    keys: pa.Table  # a row for each setting
    # "run.…" are [setting, seed, …] and "curve.…" are [setting, checkpoint]; or the file that holds them.
    content: dict[str, np.ndarray] | Path
    # The settings for which it is used whole; see `without_overlap`.
    used: np.ndarray = field(default_factory=lambda: NONE)

    @cached_property
    def ids(self) -> list[str]:
        return self.keys["config_id"].to_pylist()

    @property
    def seeds(self) -> np.ndarray:
        return seeds_of(self.header.seeds)

    @cached_property
    def name(self) -> str:
        """The same work has the same name, so doing it twice stores it once."""
        if isinstance(self.content, Path):
            return self.content.name
        header = self.header
        return digest(self.ids, header.seeds, header.claims.fingerprints, header.draws, size=12) + ".parquet"

    def with_ids(self, ids: list[str]) -> "Part":
        return replace(self, keys=self.keys.set_column(0, "config_id", pa.array(ids, pa.string())))

    def arrays(self) -> dict[str, np.ndarray]:
        if not isinstance(self.content, Path):
            return self.content
        shapes, content = self.header.shapes, self.content.read_bytes()
        # Parts of format 1 have only Parquet's own checksums.
        if self.header.format_version > 1 and not is_intact(content):
            raise ValueError(f"{self.content} is damaged")
        file = parquet.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        table = file.read(list(shapes), use_threads=False)
        flat = {name: table[name].combine_chunks().flatten().to_numpy(zero_copy_only=False) for name in shapes}
        return {name: flat[name].reshape(shape) for name, shape in shapes.items()}

    def is_whole(self) -> bool:
        with suppress(*UNREADABLE):
            if isinstance(self.content, Path) and self.header.format_version > 1:
                return is_intact(self.content.read_bytes())
            return bool(self.arrays())
        return False

    def write(self, file: BinaryIO) -> None:
        table = self.keys
        for name, array in self.arrays().items():
            offsets = np.arange(len(array) + 1) * array[0].size
            table = table.append_column(name, pa.LargeListArray.from_arrays(offsets, array.ravel()))
        header = json.dumps(self.header.model_dump()).encode()
        schema = table.schema.with_metadata({HEADER: header, HEADER_CHECKSUM: digest_bytes([header])})
        write_sealed(file, schema, [table], use_dictionary=False, write_statistics=False)


class Stored(NamedTuple):
    """A part's header as it was written, in any format, and its keys."""

    header: dict
    keys: pa.Table


def read_stored(path: Path) -> Stored:
    with parquet.ParquetFile(path, page_checksum_verification=True) as file:
        metadata = file.schema_arrow.metadata
        header = json.loads(metadata[HEADER])
        if "meanings" not in header and metadata[HEADER_CHECKSUM].decode() != digest_bytes([metadata[HEADER]]):
            raise ValueError(f"{path} is damaged")
        keys = file.read([name for name in file.schema_arrow.names if name not in header["shapes"]], use_threads=False)
    return Stored(header, keys.replace_schema_metadata())


def without_overlap(parts: list[Part]) -> dict[str, np.ndarray]:
    """Mark each part's settings as used, unless an earlier part has some of the same runs.

    Gives the edges of the seeds that each setting then has. Curves are already summed over a part's seeds,
    so they cannot be used for only some of them; `remainders` gives those runs without curves.
    """
    stored: dict[str, np.ndarray] = {}
    for part in sorted(parts, key=lambda part: (-len(part.seeds), part.name)):
        seeds, used = part.seeds, []
        # Settings with one history share one array, and so one test.
        grown: dict[int, tuple[np.ndarray, np.ndarray | None]] = {}
        for setting, config_id in enumerate(part.ids):
            before = stored.get(config_id, NONE)
            if id(before) not in grown:
                grown[id(before)] = (
                    before,
                    None if among(seeds, before).any() else np.setxor1d(before, part.header.seeds),
                )
            if (after := grown[id(before)][1]) is not None:
                stored[config_id] = after
                used.append(setting)
        part.used = np.array(used, np.int64)
    return stored


class Remainder(NamedTuple):
    part: Part
    setting: int
    is_new: np.ndarray  # over the part's seeds


def remainders(parts: list[Part]) -> tuple[list[Remainder], dict[str, np.ndarray]]:
    """The runs that only overlapping parts hold, and the edges of all the seeds that each setting has with them."""
    found, held = [], without_overlap(parts)
    for part in sorted(parts, key=lambda part: part.name):
        seeds = part.seeds
        for setting in np.delete(np.arange(len(part.ids)), part.used).tolist():
            config_id = part.ids[setting]
            if (is_new := ~among(seeds, held[config_id])).any():
                held[config_id] = np.setxor1d(held[config_id], edges_of(seeds[is_new]))
                found.append(Remainder(part, setting, is_new))
    return found, held
