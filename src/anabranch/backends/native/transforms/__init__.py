"""The passes over the loop IR. Each changes a function or a procedure in place. `compile.py` has their order."""
