"""The file of weights: a heading that ties it to one export, then each array's bytes, aligned for vectors."""

from __future__ import annotations

import hashlib
import zlib

import numpy as np

ALIGNMENT = 64


class Weights:
    def __init__(self) -> None:
        self.size = ALIGNMENT
        self._arrays: dict[int, np.ndarray] = {}  # By offset.
        self._offsets: dict[bytes, int] = {}  # By digest, so that equal contents are stored once.

    def add(self, array: np.ndarray) -> int:
        """Where the array will lie."""
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        digest = hashlib.sha256(flat.data).digest()
        if digest not in self._offsets:
            self._offsets[digest], self._arrays[self.size] = self.size, flat
            self.size += -(-flat.size // ALIGNMENT) * ALIGNMENT
        return self._offsets[digest]

    @property
    def heading(self) -> str:
        return f"anabranch weights {hashlib.sha256(b''.join(self._offsets)).hexdigest()[:40]}"

    @property
    def contents(self) -> list[bytes | memoryview]:
        """The bytes of the file, in pieces."""
        pieces: list[bytes | memoryview] = [self.heading.encode().ljust(ALIGNMENT, b"\0")]
        for flat in self._arrays.values():
            pieces += flat.data, bytes(-flat.size % ALIGNMENT)
        return pieces

    @property
    def checksum(self) -> int:
        checksum = 0
        for piece in self.contents:
            checksum = zlib.crc32(piece, checksum)
        return checksum
