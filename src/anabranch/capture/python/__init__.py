"""Calls of Python from a running graph, as `ab.eager` asks for.

`marked` has the functions and what their calls have shown, with the forms of their `results`. `calls` puts a call into
the graph, and `running` makes it, in the `modes` of its place. Python gets and gives copies, and four modules refuse
what would let that show: `changes`, `sharing`, `histories` and `reach`.
"""
