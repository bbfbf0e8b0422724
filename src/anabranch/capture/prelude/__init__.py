"""Built-in and library behaviour, written as plain Python for the interpreter to run in place of C code."""

from anabranch.capture.prelude import (
    containers,
    copying,
    draws,
    hashing,
    iterables,
    legacy,
    library,
    loaders,
    ndarrays,
    nested,
    pytorch,
    sets,
    strings,
    tables,
)

__all__ = [
    "containers",
    "copying",
    "draws",
    "hashing",
    "iterables",
    "legacy",
    "library",
    "loaders",
    "ndarrays",
    "nested",
    "pytorch",
    "sets",
    "strings",
    "tables",
]
