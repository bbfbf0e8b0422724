"""Layers and losses over time: recurrent layers, transformers, packed sequences and CTC."""

from anabranch.torchlib.families.sequences import ctc, packing, recurrent, transformer  # noqa: F401
