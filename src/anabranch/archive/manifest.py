"""What an `.abp` file says, apart from its arrays: JSON with the graph and the signature in the IR's text form."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from anabranch.archive import container
from anabranch.archive.rebuild import rebuild
from anabranch.errors import Error, ExportError, LoadError
from anabranch.ir import Location, Module, ops, types
from anabranch.ir.interface import patterns
from anabranch.ir.interface.signature import Alias, Carry, Parameter, RequiresGrad, Signature, Update
from anabranch.ir.limits import raised_limits
from anabranch.ir.op import expect
from anabranch.ir.parser import Parser, parse_module, parse_pattern
from anabranch.ir.printer import SOURCE_WIDTH, Printer, list_reasons
from anabranch.ir.types import ListType, ScalarType, TensorType, Type
from anabranch.ir.verify import check_pattern, verify

_KINDS = {
    name: getattr(inspect.Parameter, name)
    for name in ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD")
}
# What reading data of the wrong shape raises.
_MALFORMED = (Error, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RuntimeError, AssertionError)


@dataclass(frozen=True)
class Contents:
    """A self-contained program. The inputs of "main" are the leaves of the arguments, and then `state`."""

    module: Module
    signature: Signature
    state: list[Any]  # Of arrays, numbers, lists, and None for undefined.
    lines: dict[tuple[str, int], str]  # Of source, by file and number.
    axis_names: dict[tuple[int, int], str]  # By input and axis.
    omitted: tuple[str, ...]  # The parameters that the example left to their defaults.

    def source(self, location: Location) -> str:
        """The line that the program came from. A file's paths are never opened."""
        return self.lines.get((location.file, location.line), "")


def blockers(module: Module, signature: Signature) -> list[tuple[Location | None, str]]:
    """Everything that a file cannot hold, each once."""
    found: list[tuple[Location | None, str]] = []
    held: list[tuple[Location | None, str, patterns.Pattern]] = [(None, "the result", signature.result)]
    held += [(None, f"the argument {item.name!r}", item.pattern) for item in signature.parameters]
    for update in signature.updates:
        held += [
            (None, f"the change to {update.parameter!r}", p) for p in (update.pattern, patterns.Const(update.path))
        ]
    held += [(None, f"the argument {alias.parameter!r}", patterns.Const(alias.path)) for alias in signature.aliases]
    for node in module.walk():
        if node.op is ops.opaque:
            found.append((node.location, f"{node.attrs['name']} calls into PyTorch or Python"))
        held += [(node.location, "the message", v) for v in node.attrs.values() if isinstance(v, patterns.Pattern)]
    for location, what, pattern in held:
        for part in patterns.walk(pattern):
            if isinstance(part, patterns.Const) and not _is_portable(part.value):
                found.append((location, f"{what} holds a {type(part.value).__name__}, which has no portable form"))
            for shown in filter(patterns.has_own_text, patterns.walk(part)) if type(part) is patterns.Formatted else ():
                if isinstance(shown, patterns.Object):
                    found.append((location, f"{what} needs `{shown.cls.name}.__repr__`, which a file cannot hold"))
    return list(dict.fromkeys(found))


@raised_limits()
def encode(contents: Contents) -> tuple[str, list[np.ndarray]]:
    """The manifest, and the arrays that it refers to."""
    if found := blockers(contents.module, contents.signature):
        raise ExportError(
            f"cannot save this program:{list_reasons(found, contents.source)}\n"
            "hint: a file holds tensors, numbers, strings, enums, and containers or dataclasses of them; "
            "`anabranch.register_op` defines an operation in terms of others"
        )
    printer = Printer(exact=True)
    manifest = _encode(contents, printer)
    try:
        _decode(manifest, printer.objects)
    except _MALFORMED as error:
        raise ExportError(f"cannot save the program, since the file would not load: {error}") from error
    return json.dumps(manifest), printer.objects


@raised_limits()
def decode(manifest: str, arrays: list[np.ndarray]) -> Contents:
    """The contents, verified, with all facts about sizes and failures inferred again."""
    found = _decode(json.loads(manifest), arrays)
    return replace(found, module=rebuild(found.module, found.signature))


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    container.write(Path(path), *encode(contents))


def read(path: str | os.PathLike[str]) -> Contents:
    """Call this under `loading`."""
    return decode(*container.read(Path(path)))


@contextmanager
def loading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn whatever a bad file causes, in reading it or in preparing its graph, into a `LoadError`."""
    os.fspath(path)  # A path of the wrong type is the caller's TypeError, not a malformed file.
    try:
        yield
    except LoadError as error:
        raise LoadError(f"cannot load {path}: {error}") from None
    except OSError as error:
        raise LoadError(f"cannot load {path}: {error.strerror or error}") from error
    except _MALFORMED as error:
        cause = str(error) if isinstance(error, (Error, TypeError)) else repr(error)
        raise LoadError(f"cannot load {path}: it is malformed: {cause[:1000]}") from error


def _is_portable(value: Any) -> bool:
    printer = Printer()
    printer.literal(value)
    return not printer.objects


def _encode(contents: Contents, printer: Printer) -> dict[str, Any]:
    signature = contents.signature

    def parameter(item: Parameter) -> dict[str, str]:
        entry = {"name": item.name, "kind": item.kind, "pattern": printer.pattern(item.pattern)}
        # A default with no portable form, such as a tensor, is left for the caller to pass.
        if item.has_default and _is_portable(item.default):
            entry["default"] = printer.literal(item.default)
        return entry

    def update(item: Update) -> dict[str, str]:
        path = printer.literal(item.path)
        return {"parameter": item.parameter, "path": path, "pattern": printer.pattern(item.pattern)}

    return {
        "graph": printer.module(contents.module),
        "parameters": [parameter(item) for item in signature.parameters],
        "arguments": signature.arguments,
        "result": printer.pattern(signature.result),
        "updates": [update(item) for item in signature.updates],
        "carries": [[carry.input, carry.result] for carry in signature.carries],
        "partial_updates": [update(item) for item in signature.partial_updates],
        "aliases": [[alias.parameter, printer.literal(alias.path), alias.identity] for alias in signature.aliases],
        "identical": signature.identical,
        "requires_grad": signature.requires_grad,
        "inference": signature.inference,
        "state": [_encode_state(value, printer) for value in contents.state],
        "axis_names": [[*key, name] for key, name in contents.axis_names.items()],
        "omitted": contents.omitted,
        "source": [[*key, line[:SOURCE_WIDTH]] for key, line in contents.lines.items() if line],
    }


def _encode_state(value: Any, printer: Printer) -> Any:
    if isinstance(value, list):
        return [_encode_state(item, printer) for item in value]
    if not isinstance(value, np.ndarray):
        return printer.literal(value)
    # The order of the strides decides whether `reshape` gives a view, so it is kept.
    order = sorted(range(value.ndim), key=lambda axis: -value.strides[axis])
    if value.flags.c_contiguous or order == sorted(order):
        return printer.reference(value)
    return {"array": printer.reference(value.transpose(order)), "axes": np.argsort(order).tolist()}


def _literal(text: str, arrays: list[np.ndarray]) -> Any:
    parser = Parser(text, arrays)
    return parser.whole(parser.literal)


def _decode_state(entry: Any, type_: Type, arrays: list[np.ndarray]) -> Any:
    if isinstance(entry, list) and isinstance(type_, ListType):
        return [_decode_state(item, type_.item, arrays) for item in entry]
    if isinstance(entry, dict):
        value = _literal(entry["array"], arrays).transpose(entry["axes"])
    elif (value := _literal(entry, arrays)) is None:
        return None
    if isinstance(type_, TensorType):
        fits = isinstance(value, np.ndarray) and value.dtype == type_.dtype.numpy and value.ndim == type_.rank
        expect(fits and types.fits(type_.with_shape(value.shape), type_), "the state does not have its type")
    else:
        actual = ScalarType(type(value), value if type(value) is int else None)
        expect(
            types.erase(actual) == types.erase(type_) and types.fits(actual, type_), "the state does not have its type"
        )
    return value


def _decode(manifest: dict[str, Any], arrays: list[np.ndarray]) -> Contents:
    module = parse_module(manifest["graph"], arrays)
    expect(all(node.op is not ops.opaque for node in module.walk()), "the graph has an opaque operation")
    verify(module)
    parameters = tuple(
        Parameter(
            entry["name"],
            entry["kind"],
            parse_pattern(entry["pattern"]),
            "default" in entry,
            _literal(entry.get("default", "None"), []),
        )
        for entry in manifest["parameters"]
    )
    updates, partial = (
        tuple(
            Update(entry["parameter"], _literal(entry["path"], []), parse_pattern(entry["pattern"])) for entry in part
        )
        for part in (manifest["updates"], manifest.get("partial_updates", ()))
    )
    carries = tuple(Carry(*pair) for pair in manifest["carries"])
    aliases = tuple(Alias(name, _literal(path, []), int(n)) for name, path, n in manifest.get("aliases", ()))
    pairs = tuple((int(a), int(b), bool(same)) for a, b, same in manifest.get("identical", ()))
    flags = tuple(RequiresGrad(*entry) for entry in manifest.get("requires_grad", ()))
    kinds = tuple((int(place), bool(kind)) for place, kind in manifest.get("inference", ()))
    result = parse_pattern(manifest["result"])
    signature = Signature(
        parameters, manifest["arguments"], result, updates, carries, partial, aliases, pairs, flags, kinds
    )
    _verify_signature(signature, module)
    slots = zip(manifest["state"], module.main.params[signature.arguments :], strict=True)
    state = [_decode_state(entry, param.type, arrays) for entry, param in slots]
    lines = {(file, line): str(text) for file, line, text in manifest["source"]}
    names = {(place, axis): str(name) for place, axis, name in manifest["axis_names"]}
    expect(all(0 <= axis < module.main.params[place].rank for place, axis in names), "a name belongs to no axis")
    return Contents(module, signature, state, lines, names, tuple(map(str, manifest["omitted"])))


def _verify_signature(signature: Signature, module: Module) -> None:
    inputs, results = ([value.type for value in row] for row in (module.main.params, module.main.results))
    count = signature.arguments
    expect(type(count) is int and 0 <= count <= len(inputs), "the number of arguments is wrong")
    filled = set()
    for parameter in signature.parameters:
        check_pattern(parameter.pattern, inputs[:count])
        parts = patterns.walk(parameter.pattern)
        expect(not any(isinstance(part, (patterns.Text, patterns.Formatted)) for part in parts), "an argument is text")
        filled.update(patterns.leaves(parameter.pattern))
    expect(len(filled) == count, "an input belongs to no argument")
    names = python_signature(signature).parameters
    check_pattern(signature.result, results)
    places: list[Update | Alias] = [*signature.updates, *signature.partial_updates, *signature.aliases]
    for place in places:
        steps = all(kind == "item" or (kind == "attribute" and type(step) is str) for kind, step in place.path)
        expect(place.parameter in names and steps, "a bad update")
    for update in (*signature.updates, *signature.partial_updates):
        check_pattern(update.pattern, results)
    numbers = [number for pair in signature.identical for number in pair[:2]]
    for number in numbers + [flag.input for flag in signature.requires_grad]:
        expect(0 <= number < count and isinstance(inputs[number], TensorType), "an argument is no tensor")
    for flag in signature.requires_grad:
        expect(flag.result is None or results[flag.result] == types.BOOL, "a flag is no bool")
    for carry in signature.carries:
        valid = type(carry.input) is type(carry.result) is int
        expect(valid and count <= carry.input < len(inputs) and 0 <= carry.result < len(results), "a bad carry")
        expect(types.erase(inputs[carry.input]) == types.erase(results[carry.result]), "state changes its type")


def python_signature(signature: Signature) -> inspect.Signature:
    """The signature as Python binds it. Raises ValueError for names and kinds that no function could have."""
    parameters, required = [], False
    for item in reversed(signature.parameters):
        # A default is of no use before a positional argument that has none.
        required = required or (item.kind.startswith("POSITIONAL") and not item.has_default)
        default = item.default if item.has_default and not required else inspect.Parameter.empty
        parameters.append(inspect.Parameter(item.name, _KINDS[item.kind], default=default))
    return inspect.Signature(parameters[::-1])
