"""Matrix products, and what is built on them."""

from anabranch.torchlib.families.products import attention, contractions, distances, matrices  # noqa: F401
