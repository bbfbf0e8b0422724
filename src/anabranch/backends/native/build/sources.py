"""Which files of the C runtime some generated code needs, so that a program compiles only what it uses."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from pathlib import Path

RUNTIME = Path(__file__).parents[1] / "runtime"
# Files are known by their bare names, so that an export can put them all into one folder.
INCLUDE_FLAGS = [f"-I{RUNTIME / folder}" for folder in ("core", "simd", "kernels", "python")]
_INCLUDE = re.compile(r'^\s*#\s*include\s+"([\w.]+)"', re.MULTILINE)
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_NAME = re.compile(r"\bab_\w+")
_DEFINITION = re.compile(r"^(?!static|typedef|AB_INLINE)\w[\w \t*]*?\b(ab_\w+)\([^;{}]*\)\s*\{", re.MULTILINE)
# A file whose definitions come from macros names them in its opening comment.
_DECLARED = re.compile(r"\A/\*[^\n]* Defines (.*?)\*/", re.DOTALL)


@functools.cache
def runtime_files() -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(RUNTIME.glob("*/*.[ch]"))}


@functools.cache
def _definitions() -> dict[str, str]:
    """The .c file of each function that the runtime defines for others."""
    return {
        function: name
        for name, text in runtime_files().items()
        if name.endswith(".c")
        for function in _DEFINITION.findall(text) + _NAME.findall("".join(_DECLARED.findall(text)))
    }


@functools.cache
def _uses(name: str) -> tuple[frozenset[str], frozenset[str]]:
    """The headers that a runtime file includes, and the names that it uses. A header uses what its bodies do."""
    text = runtime_files()[name]
    code = _COMMENT.sub("", text)
    if name.endswith(".h"):
        code = "".join(
            re.findall(r"\)\s*\{(?:[^\n]*\}$|.*?^\})|^#define(?:\\\n|[^\n])*", code, re.DOTALL | re.MULTILINE)
        )
    return frozenset(_INCLUDE.findall(text)), frozenset(_NAME.findall(code))


def headers(source: str) -> list[str]:
    """The runtime's headers that the source includes, directly or not."""
    found: set[str] = set()
    waiting = set(_INCLUDE.findall(source))
    while waiting := (waiting - found) & runtime_files().keys():
        found |= waiting
        waiting = {header for name in waiting for header in _uses(name)[0]}
    return sorted(found)


def libraries(sources: Iterable[str]) -> list[str]:
    """The runtime's .c files that define a function which the sources reach. Each comes after those that it uses."""
    seen: set[str] = set()
    ordered: list[str] = []

    def visit(source: str, names: Iterable[str]) -> None:
        reached = set(names).union(*(_uses(header)[1] for header in headers(source)))
        for name in sorted({_definitions()[function] for function in reached & _definitions().keys()}):
            if name not in seen:
                seen.add(name)
                visit(runtime_files()[name], _uses(name)[1])
                ordered.append(name)

    for source in sources:
        visit(source, _NAME.findall(source))
    return ordered


@functools.cache
def core() -> tuple[str, ...]:
    """The .c files that every call from Python needs. They are linked as one library."""
    return tuple(libraries([runtime_files()["python.c"]]))


def is_process_wide(name: str) -> bool:
    """Whether all programs share one copy of this .c file, as its opening comment then says."""
    return "One copy per process." in runtime_files()[name].partition("*/")[0]
