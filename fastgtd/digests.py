"""Short names for content. Stored results hold these, so what `digest` gives for a value must never change."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np


def digest_bytes(pieces: Iterable[bytes], size: int = 16) -> str:
    state = hashlib.blake2b(digest_size=size)
    for piece in pieces:
        state.update(piece)
    return state.hexdigest()


def digest(*content: object, size: int = 8) -> str:
    """Of numbers, text, and lists and dicts of them."""
    return digest_bytes([json.dumps(content, default=repr).encode()], size)


def digest_rows(prefix: str, table: np.ndarray) -> list[str]:
    start, content, size = prefix.encode(), table.tobytes(), table[0].nbytes
    rows = (content[row * size : (row + 1) * size] for row in range(len(table)))
    return [hashlib.blake2b(start + row, digest_size=8).hexdigest() for row in rows]


@cache
def source_digest() -> str:
    """Of this package's code, as it stood when first asked for."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return digest_bytes(path.read_bytes().replace(b"\r\n", b"\n") for path in files)
