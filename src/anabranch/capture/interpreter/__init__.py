"""The interpreter's state, and its rules for straight-line Python: expressions, attributes and calls."""
