"""One function for each command, given its parsed options."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

import anabranch
from anabranch import settings, tools
from anabranch.backends import native
from anabranch.cli import inputs
from anabranch.cli.inputs import UsageError
from anabranch.errors import InputError
from anabranch.ir import ScalarType
from anabranch.ir.interface import patterns
from anabranch.passes import for_backend
from anabranch.program import Program, load


def _load(path: str, backend: str = "auto") -> Program:
    if path.endswith(".py"):
        raise UsageError(f"{path} is source, not a saved program: `export`, `show` and `explain` take {path}:NAME")
    if not os.path.exists(path):
        raise UsageError(f"{path}: no such file")
    return load(path, backend=backend)


def _on_target(options: Namespace, action: Callable[..., Any] | None = None) -> Any:
    """`action` of the target and its example arguments. Without one, the target's program."""
    if os.path.exists(options.target) or ":" not in options.target:
        program = _load(options.target)
        if options.inputs or options.example:
            raise UsageError("a saved program needs no example inputs")
        return action(program) if action else program
    import torch

    from anabranch.cli import targets

    target, args, kwargs = targets.resolve(options.target, options.inputs, options.example)
    with torch.no_grad():
        return (action or anabranch.capture)(target, *args, **kwargs)


def _require_folder(path: str) -> None:
    """Said before the work, not after it."""
    if not os.path.isdir(folder := os.path.dirname(os.path.abspath(path))):
        raise UsageError(f"{folder}: no such folder")


def run(options: Namespace) -> None:
    if options.output:
        _require_folder(options.output)
        if not options.output.endswith(inputs.ARRAY_FILES):
            raise UsageError(f"the output's name must end in {', '.join(inputs.ARRAY_FILES)}")
    program = _load(options.program, options.backend)
    parameters = {parameter.name: parameter.pattern for parameter in program.signature.parameters}
    args, kwargs = inputs.parse(options.inputs, list(parameters))

    def fitted(name: str, value: Any) -> Any:
        """Files hold numbers as arrays, and a shell user writes 1 for 1.0 and a list for an array."""
        pattern = parameters.get(name)
        type_: Any = program.input_types[pattern.index] if isinstance(pattern, patterns.Leaf) else None
        if isinstance(type_, ScalarType) or isinstance(pattern, patterns.Const):
            value = value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value
            return float(value) if type_ and type_.kind is float and type(value) is int else value
        if hasattr(type_, "dtype") and isinstance(value, (list, int, float)):
            array = np.asarray(value)
            dtype = np.float32 if type_.dtype.name == "bfloat16" else type_.dtype.numpy
            return np.array(value, dtype) if np.can_cast(array.dtype, dtype, "same_kind") else array
        return value

    args[: len(parameters)] = map(fitted, parameters, args)
    try:
        result = program(*args, **{name: fitted(name, value) for name, value in kwargs.items()})
    except InputError as error:
        raise UsageError(str(error)) from error
    if options.output:
        print(f"wrote {', '.join(inputs.write(options.output, result)) or 'no array'} to {options.output}")
        return
    for name, value in inputs.leaves(result):
        shape = f": {value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else ""
        print(f"{name}{shape} =", value, sep="\n" if np.ndim(value) > 1 else " ")


def export(options: Namespace) -> None:
    suffix = os.path.splitext(options.output)[1]
    kind = options.format or {".abp": "abp", ".onnx": "onnx", "": "c"}.get(suffix)
    if kind is None:
        raise UsageError(f"{suffix} is no format: write to an .abp file, an .onnx file or a folder, or give --format")
    _require_folder(options.output)
    program = _on_target(options)
    {"abp": program.save, "onnx": program.to_onnx, "c": program.to_c}[kind](options.output)
    print(f"wrote {options.output}")


def show(options: Namespace) -> None:
    if options.html:
        _require_folder(options.html)
        _on_target(options, tools.visualize).save(options.html)
        print(f"wrote {options.html}")
    elif options.loops or options.code or options.schedule:
        found = native.generate(for_backend(_on_target(options).module))
        print(found.loop_ir if options.loops else found.source if options.code else found.schedule)
    else:
        print(_on_target(options))


def explain(options: Namespace) -> None:
    explanation = _on_target(options, tools.explain)
    if explanation.error is not None:
        raise explanation.error
    print(explanation)


def cache(options: Namespace) -> None:
    from anabranch.backends.native.build import cache

    entries = cache.clear() if options.action == "clear" else cache.entries()
    amount = f"{len(entries)} entries, {sum(entry.size for entry in entries) / 2**20:.1f} MB"
    if options.action == "clear":
        print(f"removed {amount} from {settings.cache_folder()}")
    else:
        print(f"{settings.cache_folder()}: {amount} of at most {cache.limit() >> 20} MB")
