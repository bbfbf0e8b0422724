"""Arguments from the words of a command line, and results to files."""

from __future__ import annotations

import ast
import dataclasses
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anabranch import files
from anabranch.ir.interface.arrays import to_array, without_bits

ARRAY_FILES = (".npy", ".npz", ".safetensors")
_SPEC = re.compile(r"(\w+)\[([\w\s,?]*)\]")
_ZIP_COUNT_FROM_END = 12  # Where a zip file, without its comment, says how many entries it has.
Spec = Callable[[str, list[int | str | None]], Any]


class UsageError(Exception):
    """The command line, or a file that it names as an input, is wrong."""


def _read_safetensors(path: str) -> dict[str, np.ndarray]:
    import safetensors.numpy  # Here, since a machine that only runs programs may have nothing but NumPy.

    return {name: array.copy() for name, array in safetensors.numpy.load_file(path).items()}


def _read_numpy(path: str) -> np.ndarray | dict[str, np.ndarray]:
    with open(path, "rb") as file:
        found = np.load(file, allow_pickle=False)
        if isinstance(found, np.ndarray):
            return found
        # NumPy stops reading at the end of an array, which may be before the checksum is compared.
        if damaged := found.zip.testzip():
            raise ValueError(f"its entry {damaged} is damaged")
        arrays = dict(found)
        file.seek(-len(found.zip.comment) - _ZIP_COUNT_FROM_END, os.SEEK_END)
        if int.from_bytes(file.read(2), "little") != min(len(arrays), 0xFFFF):
            raise ValueError("its list of entries is damaged")
    if others := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise ValueError(f"its entry {others[0]} is not an array")
    return arrays


def _read(path: str) -> np.ndarray | dict[str, np.ndarray]:
    if not os.path.isfile(path):
        raise UsageError(f"{path}: no such file")
    try:
        return _read_safetensors(path) if path.endswith(".safetensors") else _read_numpy(path)
    except ImportError:
        raise
    except Exception as error:  # Damage may surface as any exception of the zip reader, zlib or Python's parser.
        reason = "it is damaged, or holds Python objects" if "pickle" in str(error) else str(error) or "it is damaged"
        raise UsageError(f"{path} cannot be read as arrays: {reason}") from error


class _NonFiniteNumbers(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(float(node.id)) if node.id.lower() in ("inf", "infinity", "nan") else node


def _value(word: str, spec: Spec | None) -> Any:
    if spec is not None and (match := _SPEC.fullmatch(word)):
        sizes = [size.strip() for size in match[2].split(",") if size.strip()]
        return spec(match[1], [None if size == "?" else int(size) if size.isdecimal() else size for size in sizes])
    try:
        return ast.literal_eval(_NonFiniteNumbers().visit(ast.parse(word.strip(), mode="eval")))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        shapes = ', a shape such as "float32[batch,3]"' if spec else ""
        raise UsageError(f"{word} is not an {', '.join(ARRAY_FILES)} file{shapes} or a Python literal") from None


def parse(words: Sequence[str], names: Sequence[str], spec: Spec | None = None) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments for parameters with these names."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}

    def name(key: str, value: Any) -> None:
        if key in kwargs:
            raise UsageError(f"the argument {key} is given twice")
        kwargs[key] = value

    for word in words:
        key, equals, text = word.partition("=")
        key, text = (key, text) if equals and key.isidentifier() and not os.path.isfile(word) else ("", word)
        value: Any = _read(text) if text.endswith(ARRAY_FILES) else _value(text, spec)
        several = isinstance(value, dict) and text.endswith(ARRAY_FILES)
        if several and list(value) == [f"arr_{at}" for at in range(len(value))]:  # From `np.savez(file, a, b)`.
            if key:
                name(key, list(value.values()))
            else:
                args.extend(value.values())
        elif several and not key and (len(value) != 1 or set(value) <= set(names)):
            for pair in value.items():
                name(*pair)
        else:
            value = next(iter(value.values())) if several and len(value) == 1 else value
            if key:
                name(key, value)
            else:
                args.append(value)
    return args, kwargs


def leaves(value: Any, path: str = "output") -> Iterator[tuple[str, Any]]:
    """The parts of a result, with names such as `output.0` and `output.logits`."""
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif dataclasses.is_dataclass(value):
        parts = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    elif isinstance(value, (tuple, list)):
        parts = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        torch = sys.modules.get("torch")
        yield path, without_bits(to_array(value)) if torch and isinstance(value, torch.Tensor) else value
        return
    for key, part in parts:
        yield from leaves(part, f"{path}.{key}")


def write(path: str, result: Any) -> list[str]:
    """Write a result's arrays and numbers, and give their names. None is left out."""
    arrays = {name: np.asarray(value, order="C") for name, value in leaves(result) if value is not None}
    for name, array in arrays.items():
        if array.dtype.kind not in ("biuf" if path.endswith(".safetensors") else "biufcU"):
            raise UsageError(f"{path} cannot hold {name}, which is not an array of numbers")
    if path.endswith(".npy"):
        if len(arrays) != 1:
            raise UsageError(f"the result has {len(arrays)} arrays, and an .npy file holds one: use .npz")
        with files.replacing(path) as file:
            np.save(file, next(iter(arrays.values())))
    elif path.endswith(".npz"):
        with files.replacing(path) as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
    else:
        import safetensors.numpy

        files.write(path, safetensors.numpy.save(arrays))
    return list(arrays)
