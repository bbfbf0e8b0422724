"""Names and calls of the C functions that a program is made of."""

from __future__ import annotations

import hashlib

from anabranch.ir import Module


def add(routines: dict[str, str], text: str) -> str:
    """Name the function `KERNEL` of some C after its text, so that a program holds it once however often it is used."""
    name = "kernel_" + hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
    routines.setdefault(name, text.replace("KERNEL", name))
    return name


def function_name(module: Module, name: str) -> str:
    """Names in a graph are anyone's text, so C gets numbers."""
    return "run_main" if name == "main" else f"function_{list(module.functions).index(name)}"


def checked(call: str) -> str:
    """A call of a runtime kernel that fails only for lack of memory."""
    return f"if (AB_RARE({call})) {{ ab_no_memory(cx); goto fail; }}"
