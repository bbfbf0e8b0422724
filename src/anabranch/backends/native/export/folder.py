"""Writes the folder: the generated code, the parts of the runtime that it uses, and the files around them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any, Protocol

from anabranch import files
from anabranch.backends.native.build import compiler, sources
from anabranch.backends.native.build.link import Unit
from anabranch.backends.native.compile import generate, obstacles
from anabranch.backends.native.export.interface import Interface
from anabranch.backends.native.export.weights import Weights
from anabranch.backends.native.render import messages
from anabranch.errors import ExportError
from anabranch.ir import Location, Module, ops, sizes
from anabranch.ir.interface import patterns as pat
from anabranch.ir.interface.arrays import as_pairs, map_complex
from anabranch.ir.interface.signature import Signature
from anabranch.ir.printer import list_reasons
from anabranch.ir.types import dims
from anabranch.passes.complex_numbers import split_complex

_FILES = Path(__file__).with_name("files")
_FIXED_UNITS = ("model.c", "weights.c", "processors.c", "values.c", "formats.c")


class Lowered(Protocol):
    """A pure module without gradient marks, as `anabranch.execution` describes it."""

    @property
    def module(self) -> Module: ...
    @property
    def written(self) -> Sequence[int]: ...
    @property
    def needed(self) -> Sequence[int]: ...


def blockers(module: Module, signature: Signature) -> list[tuple[Location | None, str]]:
    """Everything that stops the export of a pure module, each once."""
    found = [(place, f"native code cannot run {what}") for place, what in obstacles(module)]
    opaque = (node for node in module.walk() if node.op is ops.opaque)
    found += [(node.location, f"{node.attrs['name']} calls into PyTorch or Python") for node in opaque]
    prints = (messages.Site(node) for node in module.walk() if node.op is ops.emit)
    found += [(site.location, f"only Python can write {what}") for site in prints for what in site.beyond_c]
    for parameter in signature.parameters:
        if any(isinstance(part, pat.Choice) for part in pat.walk(parameter.pattern)):
            found.append((None, f"the argument {parameter.name!r} has several forms"))
    for param in module.main.params:
        if any(isinstance(dim, sizes.Expr) and list(sizes.symbols(dim)) != [dim] for dim in dims(param.type)):
            found.append((None, f"a size of the input {param.name!r} is computed from other sizes"))
    for pattern in (signature.result, *(update.pattern for update in signature.updates)):
        if any(isinstance(part, pat.Formatted) and pat.leaves(part) for part in pat.walk(pattern)):
            found.append((None, "the program gives back a string that is made at run time"))
    return list(dict.fromkeys(found))


def export_c(folder: str | os.PathLike[str], lowered: Lowered, signature: Signature, state: Sequence[Any]) -> None:
    """`state` has the first values, as NumPy arrays, numbers, lists or None, of the inputs after the arguments."""
    if reasons := blockers(lowered.module, signature):
        raise ExportError(f"C cannot hold this program:{list_reasons(reasons)}")
    module = split_complex(lowered.module)
    state = map_complex(as_pairs, state, [param.type for param in lowered.module.main.params[signature.arguments :]])
    generated = generate(module)
    interface, weights = Interface(module, signature, lowered.written), Weights()
    sites = [messages.Site(node) for node in generated.program.sites]
    if places := dict.fromkeys(str(site.location) for site in sites if site.shows_tensor):
        warnings.warn(f"C writes tensors as plain numbers, at {', '.join(places)}", stacklevel=3)

    tables = interface.tables(generated.program.constants, state, lowered.needed, weights)
    units = {f"graph_{number}.c": unit for number, unit in enumerate(generated.code.units())}
    units["interface.c"] = Unit(tables + messages.visitor(sites), ("-O1",))
    units |= {name: Unit(_fixed(name)) for name in _FIXED_UNITS}
    runtime, called = sources.runtime_files(), [name for unit in units.values() for name in unit.calls]
    units |= {name: Unit(runtime[name]) for name in sources.libraries(called)}

    texts = {f"src/{name}": unit.source for name, unit in units.items()} | {"src/interface.h": _fixed("interface.h")}
    texts |= {f"src/{name}": runtime[name] for name in sources.headers()}
    counts = {"inputs": signature.arguments, "outputs": len(interface.outputs)}
    texts["model.h"] = Template(_fixed("model.h.in")).substitute(summary=interface.summary(), **counts)
    texts["example.c"] = _fixed("example.c")
    texts["Makefile"] = _makefile(units)
    contents: dict[str, files.Contents] = {name: [text.encode()] for name, text in texts.items()}
    # Users make the example their own, and it suits any export.
    files.update_folder(Path(folder), {**contents, "weights.bin": weights.contents}, starting_points=["example.c"])


def _fixed(name: str) -> str:
    return (_FILES / name).read_text(encoding="utf-8")


def _makefile(units: dict[str, Unit]) -> str:
    objects = {f"src/{name.removesuffix('.c')}.o": " ".join(unit.flags) for name, unit in units.items()}
    return Template(_fixed("Makefile.in")).substitute(
        language=" ".join(compiler.LANGUAGE_FLAGS),
        objects=" ".join(objects),
        levels="".join(f"{name}: LEVEL = {flags}\n" for name, flags in objects.items() if flags != "-O2"),
    )
