"""The file of weights: a heading that ties it to one export, then each array's bytes, aligned for vectors."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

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

    def write(self, path: Path) -> None:
        """Replace the file rather than change it, since a running program may have it mapped."""
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        try:
            with open(partial, "wb") as file:
                file.write(self.heading.encode())
                for offset, flat in self._arrays.items():
                    file.seek(offset)
                    file.write(flat.data)
                file.truncate(self.size)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
