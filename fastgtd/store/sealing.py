"""Parquet files that carry a checksum of all their bytes. Parquet's own cover neither page headers nor the footer."""

import os
import zlib
from collections.abc import Iterable
from typing import BinaryIO

import pyarrow as pa
from pyarrow import parquet

# JSON escapes the control character, so no header can imitate this.
MARK, BLANK = b"\x01crc32:", b"00000000"
PIECE_BYTES = 1 << 22
UNREADABLE = (OSError, pa.ArrowException, KeyError, TypeError, ValueError)


def _checksum(content: bytes, place: int, before: int = 0) -> bytes:
    with memoryview(content) as view:
        return b"%08x" % zlib.crc32(view[place + len(BLANK) :], zlib.crc32(view[:place], before))


def write_sealed(file: BinaryIO, schema: pa.Schema, pieces: Iterable[pa.Table], **options: object) -> None:
    """`file` must be open for reading too."""
    with parquet.ParquetWriter(file, schema, write_page_checksum=True, **options) as writer:
        for piece in pieces:
            writer.write_table(piece)
        writer.add_key_value_metadata({"fastgtd.checksum": MARK + BLANK})
    # The mark is in the footer, whose length is in the four bytes before the closing magic number.
    end = file.seek(-8, os.SEEK_END)
    start = file.seek(end - int.from_bytes(file.read(4), "little"))
    footer = file.read()
    file.seek(0)
    before = 0
    while file.tell() < start:
        before = zlib.crc32(file.read(min(PIECE_BYTES, start - file.tell())), before)
    place = footer.rfind(MARK) + len(MARK)
    file.seek(start + place)
    file.write(_checksum(footer, place, before))


def is_intact(content: bytes) -> bool:
    place = content.rfind(MARK) + len(MARK)
    return place >= len(MARK) and content[place : place + len(BLANK)] == _checksum(content, place)
