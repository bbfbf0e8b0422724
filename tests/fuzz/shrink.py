"""Makes a program smaller while it keeps its fault. Each step stays within the grammar, so the program still ends."""

from dataclasses import replace

from fuzz.tree import Node

SIMPLEST = {"int": ["1", "n"], "test": ["True", "d > 0"], "vector": ["x"], "iterable": ["range(n)"], "value": ["None"]}


def _nodes(node, path=()):
    """Each node with its path, parents first."""
    yield path, node
    for place, part in enumerate(node.parts):
        if isinstance(part, Node):
            yield from _nodes(part, (*path, place))


def _replaced(node, path, new):
    if not path:
        return new
    place = path[0]
    return Node(node.rule, (*node.parts[:place], _replaced(node.parts[place], path[1:], new), *node.parts[place + 1 :]))


def _simpler(node):
    if node.rule in ("block", "results"):
        for place in range(len(node.parts)):
            yield Node(node.rule, (*node.parts[:place], *node.parts[place + 1 :]))
    inner = [found for path, found in _nodes(node) if path]
    if node.rule in ("compound", "jump", "simple", "risky", "opening"):
        yield Node("block", ())
        yield from (found for found in inner if found.rule in ("block", "simple", "failure"))
    else:
        yield from (Node(node.rule, (text,)) for text in SIMPLEST.get(node.rule, ()))
        yield from (found for found in inner if found.rule == node.rule)


def shrink(program, still_fails):
    """`still_fails` takes a source. Every node is visited in turn, until a whole round changes nothing."""
    source, rejected, before = program.source(), set(), None
    while source != before:
        before, position = source, 0
        while position < len(nodes := list(_nodes(program.body))):
            path, node = nodes[position]
            for simpler in _simpler(node):
                candidate = replace(program, body=_replaced(program.body, path, simpler))
                text = candidate.source()
                if len(text) < len(source) and text not in rejected:
                    if still_fails(text):
                        program, source = candidate, text
                        break
                    rejected.add(text)
            else:
                position += 1
    return program
