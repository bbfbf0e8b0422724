"""Anabranch compiles ordinary PyTorch code, control flow included, to one static graph."""

from anabranch.errors import BackendError, CaptureError, Error, ExportError, InputError, LoadError

__all__ = ["BackendError", "CaptureError", "Error", "ExportError", "InputError", "LoadError"]
