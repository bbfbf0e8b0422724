"""A program as a folder of C that builds without Python. See docs/c-export.md."""

from anabranch.backends.native.export.folder import blockers, export_c

__all__ = ["blockers", "export_c"]
