"""The bytes of an `.abp` file: a safetensors file whose metadata opens with a preamble of fixed layout.

The `safetensors` package reads these files, but it is not used here: its NumPy interface copies every tensor, both
ways, and a machine that only runs programs needs nothing but NumPy.
"""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anabranch import files
from anabranch.errors import ExportError, LoadError

FORMAT_VERSION = 2  # It only adds operations, patterns and optional keys to version 1, so one reader serves both.
MAX_HEADER_BYTES = 100_000_000  # As in safetensors.
ALIGNMENT = 64

_MAGIC = b'{"__metadata__":{"format":"anabranch","version":"'
_PREAMBLE = _MAGIC + b'%04d","bytes":"%020d","sha256":"%s",'
_PREAMBLE_FORM = re.compile(re.escape(_MAGIC) + rb'[0-9]{4}","bytes":"([0-9]{20})","sha256":"([0-9a-f]{64})",')
_NO_DIGEST = b"0" * 64
_PREAMBLE_END = 8 + len(_PREAMBLE % (0, 0, _NO_DIGEST))
_DIGEST_START = _PREAMBLE_END - len(_NO_DIGEST + b'",')
_COMPLEX = ".complex"  # Ends the name of an array whose last axis holds real and imaginary parts.
_DTYPES = {
    code: np.dtype(name)
    for code, name in zip(
        "BOOL U8 I8 I16 I32 I64 F16 BF16 F32 F64".split(), "? u1 i1 <i2 <i4 <i8 <f2 <u2 <f4 <f8".split(), strict=True
    )
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def write(path: Path, manifest: str, arrays: Sequence[np.ndarray]) -> None:
    named = [_storable(str(number), array) for number, array in enumerate(arrays)]
    # The format allows no gaps, so arrays that keep the alignment go first.
    named.sort(key=lambda entry: (entry[1].nbytes % ALIGNMENT != 0, -entry[1].itemsize))
    entries, end = [], 0
    for name, array in named:
        entry = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        entries.append(f',"{name}":{json.dumps(entry, separators=(",", ":"))}')
        end += array.nbytes
    rest = f'"program":{json.dumps(manifest)}}}{"".join(entries)}}}'.encode()
    rest += b" " * (-(_PREAMBLE_END + len(rest)) % ALIGNMENT)
    start = _PREAMBLE_END + len(rest)
    if start - 8 > MAX_HEADER_BYTES:
        raise ExportError(f"the graph takes {start} bytes as text, and the limit is {MAX_HEADER_BYTES}")
    head = (start - 8).to_bytes(8, "little") + _PREAMBLE % (FORMAT_VERSION, start + end, _NO_DIGEST) + rest
    digest = hashlib.sha256(head)
    with files.replacing(path) as file:
        file.write(head)
        for _, array in named:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            digest.update(data)
            file.write(data)
        file.seek(_DIGEST_START)
        file.write(digest.hexdigest().encode())


def _storable(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    if array.dtype.kind == "c":
        name, array = name + _COMPLEX, np.stack([array.real, array.imag], axis=-1)
    if array.dtype not in _CODES:
        raise ExportError(f"an array of dtype {array.dtype} cannot be saved")
    return name, array


def read(path: Path) -> tuple[str, list[np.ndarray]]:
    """The manifest and the arrays of a file whose checksum holds. They are in memory, not mapped from the file."""
    with open(path, "rb") as file:
        data = _authenticated(file)
    length = int.from_bytes(data[:8].tobytes(), "little")
    if length > min(MAX_HEADER_BYTES, len(data) - 8):
        raise LoadError(f"it is malformed: its header has {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    header = json.loads(data[8 : 8 + length].tobytes())
    manifest = header.pop("__metadata__")["program"]
    arrays = {int(name.removesuffix(_COMPLEX)): _array_in(data, 8 + length, name, header[name]) for name in header}
    return manifest, [arrays[number] for number in range(len(arrays))]


def _authenticated(file: io.BufferedReader) -> np.ndarray:
    """Tell a foreign, newer, truncated or altered file from a sound one. Gives its bytes, aligned for vectors."""
    size, head = os.fstat(file.fileno()).st_size, file.read(_PREAMBLE_END)
    if not head:
        raise LoadError("it is empty: truncated, or not an Anabranch program")
    if not _MAGIC.startswith(head[8 : 8 + len(_MAGIC)]):
        guess = "; it is a zip file, as PyTorch and TorchScript write" if head.startswith(b"PK") else ""
        raise LoadError(f"it is not an Anabranch program{guess}")
    if len(head) < _PREAMBLE_END:
        raise LoadError(f"it has only {len(head)} bytes: it is truncated, or not an Anabranch program")
    version = head[8 + len(_MAGIC) :][:4]
    if version.isdigit() and int(version) > FORMAT_VERSION:
        raise LoadError(
            f"it has the newer format version {int(version)}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade Anabranch"
        )
    preamble = _PREAMBLE_FORM.fullmatch(head, 8)
    if preamble is None:
        raise LoadError("it was altered or damaged: its preamble is malformed")
    if size < int(preamble[1]):
        raise LoadError(f"it is truncated: it has {size} of {int(preamble[1])} bytes")
    room = np.empty(size + ALIGNMENT, np.uint8)
    data = room[-room.ctypes.data % ALIGNMENT :][:size]
    data[:_PREAMBLE_END] = np.frombuffer(head, np.uint8)
    rest = data[_PREAMBLE_END:].data
    digest = hashlib.sha256(head[:_DIGEST_START] + _NO_DIGEST + head[_DIGEST_START + len(_NO_DIGEST) :])
    digest.update(rest[: file.readinto(rest)])
    if digest.hexdigest().encode() != preamble[2]:
        raise LoadError("it was altered or damaged: its checksum does not match")
    return data


def _array_in(data: np.ndarray, start: int, name: str, entry: dict[str, Any]) -> np.ndarray:
    dtype, shape, (low, high) = _DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
    counts = len(shape) <= 33 and all(type(number) is int and number >= 0 for number in (low, high, *shape))
    if not counts or high - low != math.prod(shape) * dtype.itemsize or start + high > len(data):
        raise LoadError(f"it is malformed: the array {name[:40]} does not fit its place")
    array = np.frombuffer(data, dtype, math.prod(shape), start + low).reshape(shape)
    if not array.flags.aligned or (dtype.kind == "b" and array.size and array.view(np.uint8).max() > 1):
        raise LoadError(f"it is malformed: the array {name[:40]} is misaligned, or holds a bool that is not 0 or 1")
    return array.view(f"<c{2 * dtype.itemsize}")[..., 0] if name.endswith(_COMPLEX) else array
