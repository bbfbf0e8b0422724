"""Runs a function a second time without its effects: the first run logs its random draws, and the second reads them."""

from __future__ import annotations

from anabranch.autodiff.variables import Variable, assign, copy_function, inserting, promote
from anabranch.ir import INT, Builder, ListType, Module, Node, Region, Type, Value, ops
from anabranch.ir.types import erase, instantiate

_DRAWS = (ops.random, ops.bernoulli, ops.sample)
_SKIPPED = (ops.emit, ops.store, ops.check, ops.overwrite)


def _nodes(module: Module, name: str) -> list[Node]:
    """Those that a call of the function may run. A custom backward function is not among them."""
    names, found = [name], []
    for each in names:
        for node in module.functions[each].walk():
            found.append(node)
            if node.op in (ops.call, ops.checkpoint) and node.attrs["callee"] not in names:
                names.append(node.attrs["callee"])
    return found


def _is_logged(node: Node) -> bool:
    return node.op in _DRAWS or (node.op is ops.opaque and node.attrs["effect"])


def calls_python(module: Module, name: str) -> bool:
    """Whether it has an opaque call with an effect, whose autograd graph no log could stand in for."""
    return any(node.op is ops.opaque and node.attrs["effect"] for node in _nodes(module, name))


def _log_types(module: Module, name: str) -> list[Type]:
    logged = (result for node in _nodes(module, name) if _is_logged(node) for result in node.results)
    return list(dict.fromkeys(ListType(erase(result.type)) for result in logged))


def _copy_all(module: Module, name: str) -> tuple[str, list[Region]]:
    """A copy of the function that nothing calls, and all the regions of it and of copies of its callees."""
    callees = dict.fromkeys(
        node.attrs["callee"] for node in _nodes(module, name) if node.op in (ops.call, ops.checkpoint)
    )
    copies = {callee: copy_function(module, callee) for callee in callees}
    root = copy_function(module, name)
    regions = [module.functions[copy] for copy in (root, *copies.values())]
    for region in regions:
        for node in region.nodes:
            regions += node.regions
            if node.op in (ops.call, ops.checkpoint):
                node.attrs = node.attrs | {"callee": copies[node.attrs["callee"]]}
    return root, regions


def recording(module: Module, name: str) -> tuple[str, list[Type]]:
    """A function that gives the results of `name` and then its logs, and the types of those."""
    logs = {type_: Variable(type_) for type_ in _log_types(module, name)}
    if not logs:
        return name, []
    root, regions = _copy_all(module, name)
    with Builder(module):
        for region in regions:
            for place, node in reversed(list(enumerate(region.nodes))):
                with inserting(region, place + 1):
                    for result in node.results if _is_logged(node) else ():
                        log = _log_for(logs, result)
                        assign(log, ops.list_append, log, result)
        with inserting(module.functions[root], 0):
            for log in logs.values():
                assign(log, ops.list_new, item=log.type.item)
    module.functions[root].results += logs.values()
    module.functions |= promote(module, root).functions
    return root, list(logs)


def _log_for(logs: dict[Type, Variable], value: Value) -> Variable:
    return logs[ListType(erase(value.type))]


def replaying(module: Module, name: str) -> str:
    """A function that takes the parameters of `name` and then the logs of a run, and gives that run's results."""
    logs = {type_: Variable(type_) for type_ in _log_types(module, name)}
    cursors = {log: Variable(instantiate(INT)) for log in logs.values()}
    root, regions = _copy_all(module, name)
    with Builder(module):
        for region in regions:
            for place, node in reversed(list(enumerate(region.nodes))):
                if node.op is ops.checkpoint:
                    node.op = ops.call
                elif node.op in _SKIPPED or _is_logged(node):
                    del region.nodes[place]
                    with inserting(region, place):
                        for result in node.results:
                            _read(result, _log_for(logs, result), cursors)
        with inserting(module.functions[root], 0):
            for cursor in cursors.values():
                assign(cursor, ops.const, value=0)
    module.functions[root].params += logs.values()
    module.functions |= promote(module, root).functions
    return root


def _read(result: Value, log: Variable, cursors: dict[Variable, Variable]) -> None:
    """Make `result` the next entry of the log."""
    cursor = cursors[log]
    result.node = ops.list_get.emit([log, cursor], {})
    result.node.results[:] = [result]
    assign(cursor, ops.scalar, cursor, 1, fn="add")
