"""Calls of Python from a running graph, as `ab.eager` asks for.

`marked` has the functions and what their calls have shown, with the forms of their `results`. `calls` puts a call into
the graph, `running` makes it, and `changes` sees whether it changed anything of the graph's.
"""
