"""A directory of results: reading it, whatever state it is in, and adding to it."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
from pyarrow import parquet

from fastgtd.digests import digest
from fastgtd.errors import InputError
from fastgtd.store import format_1, schema
from fastgtd.store.assembly import Assembly
from fastgtd.store.files import WORK, Writer
from fastgtd.store.headers import Header
from fastgtd.store.identity import Current
from fastgtd.store.manifest import NAME, Manifest, rebuilt
from fastgtd.store.parts import Part, read_stored
from fastgtd.store.results import Results
from fastgtd.store.sealing import UNREADABLE, is_intact, write_sealed
from fastgtd.store.seeds import edges_of
from fastgtd.store.unfinished import Unfinished, file_name, unfinished_in

STAMP = b"fastgtd.made_from"


class Store:
    def __init__(self, directory: str | Path) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise InputError(f"Give the path of a results directory, not {type(directory).__name__}.")
        self.directory = Path(directory).expanduser()
        self.parts_folder = self.directory / "parts"
        self._writer = Writer(self.directory, "merge")
        # By file name; None for one that is damaged, so that its runs count as missing.
        self._parts: dict[str, Part | None] = {}
        self._of_format_1: dict[str, tuple[Part, dict[str, str]]] = {}
        self.n_damaged = 0  # found so while making tables

    # Reading

    def part_files(self) -> list[Path]:
        return sorted(self.parts_folder.glob("*.parquet"))

    def _refuse_if_newer(self, version: object) -> None:
        if isinstance(version, int) and version > schema.FORMAT_VERSION:
            raise InputError(
                f"{self.directory} has format version {version}, and this fastgtd reads up to "
                f"{schema.FORMAT_VERSION}. Upgrade it."
            )

    def _read_part(self, path: Path) -> Part | None:
        try:
            stored = read_stored(path)
            if "meanings" in stored.header:
                part = format_1.translated(stored, path)
                self._of_format_1[path.name] = part, stored.header["meanings"]
                return format_1.with_current_ids(part)
        except UNREADABLE:
            return None
        self._refuse_if_newer(stored.header["format_version"])
        return Part(Header.model_validate(stored.header), stored.keys, path)

    def parts(self, files: Sequence[Path] | None = None, version: int = schema.FORMAT_VERSION) -> list[Part]:
        """All that can be read, with the ids that they have under a manifest of that `version`."""
        files = self.part_files() if files is None else files
        self._parts |= {path.name: self._read_part(path) for path in files if path.name not in self._parts}
        parts = [part for path in files if (part := self._parts[path.name])]
        return [self._of_format_1.get(part.name, [part])[0] for part in parts] if version == 1 else parts

    def check_parts(self) -> None:
        """Read every part to its end. Otherwise damage past a header is found only when the tables are made."""
        self._parts |= {part.name: None for part in self.parts() if not part.is_whole()}

    def _read_manifest(self, path: Path) -> Manifest | None:
        content = None
        with suppress(OSError, ValueError):
            content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            self._refuse_if_newer(content.get("format_version"))
            if content.get("format_version") == 1:
                self.parts()
            with suppress(*UNREADABLE, IndexError, AttributeError):
                if content["format_version"] == 1:
                    return format_1.translated_manifest(content, list(self._of_format_1.values()))
                return Manifest.decoded(content)
        return None

    def stored_manifest(self) -> Manifest | None:
        """If it is lost or damaged, its spare copy, or else one rebuilt from the parts. None if there are none."""
        if manifest := self._read_manifest(self.directory / NAME):
            return manifest
        if not (parts := self.parts()):
            return None
        return self._read_manifest(self.directory / WORK / NAME) or rebuilt(parts)

    def manifest(self) -> Manifest:
        if manifest := self.stored_manifest():
            return manifest
        if (self.directory / NAME).exists():
            raise InputError(f"{self.directory / NAME} is damaged, and no finished run is here. Run the sweep again.")
        raise InputError(f"{self.directory} holds no results. Give the directory that a run wrote to.")

    def split(self, manifest: Manifest, files: Sequence[Path] | None = None) -> tuple[list[Part], list[Part]]:
        """The parts that are current, and those that are superseded."""
        parts = self.parts(files, manifest.format_version)
        current = manifest.covering(parts).current
        holds = [current.holds(part.header.claims, part.header.drawn) for part in parts]
        return [p for p, keep in zip(parts, holds) if keep], [p for p, keep in zip(parts, holds) if not keep]

    def notices(self, manifest: Manifest) -> list[str]:
        """Whether a revision affects a row takes its task to tell, so until a run has looked, users are told that."""
        old = [part.header.claims for part in self.split(manifest)[0] if part.header.format_version == 1]
        is_unchecked = manifest.format_version == 1 or any(c.check not in manifest.current.fingerprints for c in old)
        text = (
            f"Some rows come from fastgtd 0.1.0 and may be wrong: run the sweep that made them into {self.directory} "
            "again, which recomputes only those that later corrections may affect."
        )
        return [text] * is_unchecked

    def assembled(self, manifest: Manifest, parts: list[Part]) -> Assembly:
        """Any part that turns out to be damaged is left out, and from then on counts as missing."""
        order = manifest.covering(parts).order
        try:
            return Assembly(parts, order)
        except UNREADABLE:
            # A part whose header is whole may still fail its checksums.
            if not (damaged := {part.name for part in parts if not part.is_whole()}):
                raise
        self._parts |= dict.fromkeys(damaged)
        self.n_damaged += len(damaged)
        return self.assembled(manifest, [part for part in parts if part.name not in damaged])

    def _table_path(self, name: str) -> Path:
        return self.directory / f"{name}.parquet"

    def _saved_tables(self, manifest: Manifest, files: list[Path]) -> dict[str, bytes] | None:
        """The tables' bytes, if they are intact and made from `files`. Held in memory, no later run can change them."""
        with suppress(*UNREADABLE):
            paths, stamp = [self._table_path(name) for name in schema.TABLES], _stamp(manifest, files)
            if not files or all(parquet.read_schema(path).metadata[STAMP] == stamp for path in paths):
                saved = {name: path.read_bytes() for name, path in zip(schema.TABLES, paths)}
                if not all(is_intact(each) for each in saved.values() if manifest.format_version > 1):
                    return None
                stamps = {parquet.read_schema(pa.BufferReader(each)).metadata[STAMP] for each in saved.values()}
                return saved if not files or stamps == {stamp} else None
        return None

    def results(self, computed: int = 0, write: bool = False, lazily: bool = False) -> Results:
        """With `write`, the tables on disk are brought up to date too. `lazily` reads no part until a table is used."""
        manifest, files = self.manifest(), self.part_files()
        assembly = cache(lambda: self.assembled(manifest, self.split(manifest, files)[0]))
        if lazily:
            return Results(lambda name: assembly().table(name), manifest, self.directory, computed, self.notices)
        if not computed and (saved := self._saved_tables(manifest, files)):
            return Results(partial(_read_table, saved), manifest, self.directory, computed, self.notices)
        if not files and self._table_path("runs").exists() and not write:
            raise InputError(
                f"A table in {self.directory} is damaged or missing, and no parts are there to rebuild it."
            )
        stored, manifest = manifest, manifest.covering(self.parts(files, manifest.format_version))
        if write:
            if manifest != stored:
                self.record(manifest)
            made = assembly()
            # Tables that lack a damaged part's rows must not pass for complete once it is mended.
            stamp = _stamp(manifest, [path for path in files if self._parts[path.name]])
            for name in schema.TABLES:
                self._writer.publish(self._table_path(name), partial(_write_table, made, name, stamp))
            # These may have replaced a faster process's tables, which held more.
            if self.part_files() != files:
                return self.results(computed, write)
        return Results(assembly().table, manifest, self.directory, computed, self.notices)

    def superseded(self) -> Results:
        manifest, files = self.manifest(), self.part_files()
        assembly = self.assembled(manifest, _told_apart(self.split(manifest, files)[1]))
        return Results(assembly.table, manifest.covering(self.parts(files)), self.directory)

    def unfinished(self) -> list[Unfinished]:
        return list(unfinished_in(self.directory / WORK))

    # Writing

    @contextmanager
    def claimed(self, owner: str) -> Iterator[None]:
        """Different shards are different owners."""
        tables = [path for path in map(self._table_path, schema.TABLES) if path.exists()]
        if tables and not (self.part_files() or (self.parts_folder.is_dir() and _is_empty(tables[0]))):
            raise InputError(
                f"{tables[0]} would be overwritten, and its parts are not beside it. Choose another directory."
            )
        self._writer = Writer(self.directory, owner)
        with self._writer.claimed():
            with self._writer.explaining():
                self.parts_folder.mkdir(exist_ok=True)
            yield

    def migrated(self, manifest: Manifest) -> Manifest:
        """In the current format, with the ids that go with it."""
        if manifest.format_version == schema.FORMAT_VERSION:
            return manifest
        parts = zip(self.parts(version=manifest.format_version), self.parts())
        new = {old: new for before, after in parts for old, new in zip(before.ids, after.ids)}
        groups = [
            group.model_copy(
                update={"config_ids": " ".join(dict.fromkeys(new.get(i, i) for i in group.config_ids.split()))}
            )
            for group in manifest.plan.groups
        ]
        plan = manifest.plan.model_copy(update={"groups": groups})
        return manifest.model_copy(update={"format_version": schema.FORMAT_VERSION, "plan": plan})

    def begin(self, manifest: Manifest) -> None:
        """Make `manifest` the directory's, which migrates it if it was in an earlier format."""
        # First the runs that `tune` left in subdirectories, which are matched to these rows by their ids.
        for store in (Store(path.parent) for path in self.directory.glob("*fresh_*/parts")):
            versions = [each.format_version for each in (store.stored_manifest(), self.stored_manifest()) if each]
            if min(versions, default=schema.FORMAT_VERSION) < schema.FORMAT_VERSION and store.parts():
                with store.claimed("migration"):
                    store.record(store.migrated(store.manifest()))
                    store.results(write=True)
        self.record(self.migrated(manifest))

    def record(self, manifest: Manifest) -> None:
        # The parts cannot tell of runs that were only planned, or of an edit that no run followed, so a copy is kept.
        content = manifest.encoded()
        for folder in (self._writer.work, self.directory):
            self._writer.publish(folder / NAME, lambda file: file.write(content))

    def add(self, result: Part | Unfinished) -> None:
        if isinstance(result, Unfinished):
            self._writer.publish(self._writer.work / result.name, result.write)
            return
        path = self.parts_folder / result.name
        self._writer.publish(path, result.write)
        self._parts[path.name] = Part(result.header, result.keys, path)
        self.discard(file_name(result.ids, edges_of(result.seeds).tolist()))

    def discard(self, unfinished: str) -> None:
        with self._writer.explaining():
            (self._writer.work / unfinished).unlink(missing_ok=True)

    def adopt(self, path: Path) -> None:
        """Copy another directory's part, unless a whole one of that name is here."""
        ours = self.parts_folder / path.name
        if not ((part := self._read_part(ours)) and part.is_whole()):
            self._writer.publish(ours, lambda file: file.write(path.read_bytes()))
            self._parts.pop(path.name, None)


def _stamp(manifest: Manifest, files: Sequence[Path]) -> bytes:
    content = manifest.model_dump(mode="json", include={"current", "order"})
    return digest(json.dumps(content, sort_keys=True), [path.name for path in files], size=16).encode()


def _is_empty(table: Path) -> bool:
    with suppress(*UNREADABLE):
        return not parquet.read_metadata(table).num_rows
    return False


def _read_table(saved: dict[str, bytes], name: str) -> pa.Table:
    return parquet.ParquetFile(pa.BufferReader(saved[name])).read()


def _write_table(assembly: Assembly, name: str, stamp: bytes, file: BinaryIO) -> None:
    pieces = assembly.slices(name)
    first = next(pieces)
    repeated = [field.name for field in first.schema if field.name not in schema.MEASURED]
    write_sealed(file, first.schema.with_metadata({STAMP: stamp}), chain([first], pieces), use_dictionary=repeated)


def _told_apart(parts: list[Part]) -> list[Part]:
    """Versions of a task that differ only in what later seeds draw share their ids, so all but one get others."""
    versions: list[Current] = []
    renamed = []
    for part in sorted(parts, key=lambda part: part.header.context.started):
        ours = Current(draws={part.header.claims.task.fingerprint + part.header.claims.task.subject: part.header.drawn})
        number = next((n for n, each in enumerate(versions) if not each.disagreement(ours)), len(versions))
        versions[number : number + 1] = [Current.latest([*versions[number : number + 1], ours])]
        renamed.append(part.with_ids([digest(each, number) for each in part.ids]) if number else part)
    return renamed
