"""The picture of a graph: one HTML file with the source, the graph and the generated code side by side."""

from __future__ import annotations

import html
import json
import linecache
import os
import re
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from anabranch import files
from anabranch.backends import native
from anabranch.errors import BackendError
from anabranch.ir import Location
from anabranch.passes import for_backend
from anabranch.program import Program
from anabranch.tools.boxes import Drawing, place_of
from anabranch.tools.text import is_library

_CONTEXT = 8  # Lines of source around each one that made a node.
_PLACE = re.compile(r"[^\s/\\]+:\d+\b")
_KERNEL = re.compile(r"\bkernel_[0-9a-f]+")


@dataclass(frozen=True)
class Picture:
    """It shows inline in a notebook, and needs no network."""

    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        files.write(path, self.html.encode())

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 640px; border: 1px solid #d9dee3"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def visualize(target: Any, /, *args: Any, **kwargs: Any) -> Picture:
    """Draw a `Program`, or a function or module as captured for these example arguments."""
    if isinstance(target, Program):
        if args or kwargs:
            raise TypeError("a Program needs no example arguments")
        # The paths in a file from elsewhere say nothing about the files here, so only its own lines are shown.
        return _draw(target, "graph", target.source, 0)
    from anabranch.jit import capture
    from anabranch.jit.compiled import original
    from anabranch.jit.progress import name_of

    def read(location: Location) -> str:
        return linecache.getline(location.file, location.line).rstrip()

    return _draw(capture(target, *args, **kwargs), name_of(original(target)), read, _CONTEXT)


def _sources(used: Iterable[Location], read: Callable[[Location], str], context: int) -> list[dict[str, Any]]:
    """An excerpt of each file, the user's own first."""
    files: dict[str, set[int]] = {}
    for location in used:
        files.setdefault(location.file, set()).add(location.line)
    made = []
    for file in sorted(files, key=is_library):
        near = {number for line in files[file] for number in range(max(1, line - context), line + context + 1)}
        lines: list[Any] = []
        for number in sorted(near):
            location = Location(file, number)
            lines += [["⋮", "", []]] if lines and number - 1 not in near else []
            lines.append([number, read(location), [place_of(location)] if number in files[file] else []])
        while not lines[-1][1] and not lines[-1][2]:
            lines.pop()
        made.append({"name": os.path.basename(file), "lines": lines})
    return made or [{"name": "none", "lines": []}]


def _listing(name: str, text: str, known: set[str | None]) -> dict[str, Any]:
    """A comment that names source lines links them to the rest of its block, and to the kernels called there."""
    lines: list[Any] = []
    kernels: dict[str, list[str]] = {}
    places, depth = [], 0
    for number, line in enumerate(text.splitlines(), 1):
        indent = len(line) - len(line.lstrip())
        if line.lstrip().startswith(("/*", "#")) and (named := _PLACE.findall(line)):
            places, depth = [place for place in named if place in known], indent
        elif indent < depth or not line:
            places = []
        for kernel in _KERNEL.findall(line):
            kernels.setdefault(kernel, []).extend(places)
        lines.append([number, line, places])
    places = []
    for entry in lines:
        if entry[1][:1].isalpha() and entry[1].endswith("{") and (kernel := _KERNEL.search(entry[1])):
            places = list(dict.fromkeys(kernels[kernel[0]]))
        entry[2] = entry[2] or places
        places = [] if entry[1] == "}" else places
    return {"name": name, "lines": lines}


def _draw(program: Program, title: str, read: Callable[[Location], str], context: int) -> Picture:
    module = for_backend(program.module)
    drawing = Drawing(module, program.signature.arguments, read)
    locations = dict.fromkeys(node.location for node in module.walk() if node.location)
    used = [place for location in locations for place in location.stack()]
    try:
        made = native.generate(module)
        texts = {"C": made.source, "graph text": drawing.text, "schedule": made.schedule}
    except BackendError as error:
        texts = {"graph text": drawing.text, "C": f"There is no native code: {error}"}
    places = set(map(place_of, used))
    data = {
        "root": drawing.root.as_json(),
        "sources": _sources(used, read, context),
        "generated": [_listing(name, text, places) for name, text in texts.items()],
    }

    def asset(name: str) -> str:
        return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")

    page = string.Template(asset("page.html")).substitute(
        title=html.escape(title),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=asset("page.css"),
        licence=asset("dagre.LICENSE.txt"),
        layout=asset("dagre.min.js"),
        script=asset("page.js"),
    )
    return Picture(page)
