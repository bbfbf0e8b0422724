"""Special functions. Those that need a series work in float64, so one definition serves every dtype."""

from anabranch.torchlib.families.special import bessel, floats, functions, incomplete  # noqa: F401
