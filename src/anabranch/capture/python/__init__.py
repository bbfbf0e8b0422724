"""Calls of Python from a running graph, as `ab.eager` asks for.

`marked` has the functions and what their calls have shown, with the forms of their `results`. `calls` puts a call into
the graph, and `running` makes it. `changes` sees whether it changed anything of the graph's, `histories` whether a
gradient would be lost, and `reach` whether it could read the state of a `Program`.
"""
