"""Rewrites complex tensors as real ones, for the back ends that have no complex types."""

from anabranch.passes.complex_numbers.splitting import is_complex, split_complex

__all__ = ["is_complex", "split_complex"]
