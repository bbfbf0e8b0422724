"""Built-in and library behaviour, written as plain Python for the interpreter to run in place of C code."""

from anabranch.capture.prelude import containers, iterables, legacy, library, nested, pytorch, strings, tables

__all__ = ["containers", "iterables", "legacy", "library", "nested", "pytorch", "strings", "tables"]
