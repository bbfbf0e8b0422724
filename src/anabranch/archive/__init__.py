"""The `.abp` file: a program's graph, signature, state and weights. docs/file-format.md describes it."""

from anabranch.archive.container import FORMAT_VERSION
from anabranch.archive.manifest import Contents, blockers, decode, encode, loading, python_signature, read, write

__all__ = ["FORMAT_VERSION", "Contents", "blockers", "decode", "encode", "loading", "python_signature", "read", "write"]
