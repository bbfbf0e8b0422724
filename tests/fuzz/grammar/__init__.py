"""The language of the random programs, in themes. `theme.py` explains the notation.

Each program takes the core and one or two themes. With all of them at once, few programs would use any one feature
twice, and most faults need that.
"""

from fuzz.grammar import containers, control, functions, numbers, surroundings, tensors

THEMES = {
    "ints": numbers.INTS,
    "floats": numbers.FLOATS,
    "text": numbers.TEXT,
    "unlike": numbers.UNLIKE,
    "unbound": numbers.UNBOUND,
    "arithmetic": tensors.ARITHMETIC,
    "writes": tensors.WRITES,
    "matrices": tensors.MATRICES,
    "tensor-lists": tensors.TENSOR_LISTS,
    "no-axes": tensors.NO_AXES,
    "state": tensors.STATE,
    "lists": containers.LISTS,
    "nested-lists": containers.NESTED_LISTS,
    "tuples": containers.TUPLES,
    "dicts": containers.DICTS,
    "sets": containers.SETS,
    "queues": containers.QUEUES,
    "comprehensions": containers.COMPREHENSIONS,
    "iterators": containers.ITERATORS,
    "exceptions": control.EXCEPTIONS,
    "managers": control.MANAGERS,
    "match": control.MATCH,
    "functions": functions.FUNCTIONS,
    "recursion": functions.RECURSION,
    "generators": functions.GENERATORS,
    "classes": functions.CLASSES,
    "protocols": functions.PROTOCOLS,
    "arguments": surroundings.ARGUMENTS,
    "constants": surroundings.CONSTANTS,
    "pinning": surroundings.PINNING,
    "effects": surroundings.EFFECTS,
    "gradients": surroundings.GRADIENTS,
}

# How likely a theme is, where that is not 1: more for control flow and writes, less for what is slow to capture.
WEIGHTS = {
    **dict.fromkeys(("exceptions", "writes", "state", "lists", "unlike", "match"), 2),
    **dict.fromkeys(("arguments", "pinning", "gradients", "sets", "tensor-lists"), 0.5),
}
