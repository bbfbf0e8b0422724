"""The built-in functions of reflection and iteration, and the methods that all objects have."""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
import importlib.metadata
import importlib.util
import inspect
import operator
import os.path
import pickle
import struct
import sys
import types
import typing
import weakref
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture import intrinsics, prelude
from anabranch.capture.builtins import numbers, reflection
from anabranch.capture.builtins.registry import DECLINED, builtin, inspects, methods, pure
from anabranch.capture.flow import copies, exceptions, generators, iteration
from anabranch.capture.flow.paths import normal
from anabranch.capture.interpreter import attributes, authorship, calls, constants, operators, variables
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    CONTENTS,
    COPIED,
    DONE,
    MISSING,
    Choice,
    Closure,
    Entity,
    Method,
    Record,
    Status,
    Super,
    Unknown,
    View,
    class_of,
    is_stand_in,
    is_tensor,
    options_of,
)
from anabranch.capture.pytorch import tensors
from anabranch.ir import Value, ops
from anabranch.ir.interface.patterns import BASES

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

inspects(inspect.signature, inspect.getfullargspec, inspect.unwrap, issubclass, dir, collections.namedtuple)
inspects(importlib.import_module, importlib.util.find_spec, importlib.metadata.version)
inspects(os.path.join, os.path.basename, os.path.dirname, os.path.splitext, os.fsencode, os.fsdecode, sys.intern)
inspects(dataclasses.field, type.mro, type.__subclasses__)
pure(hash, len, sorted, pickle.dumps, struct.pack, struct.unpack, struct.calcsize)


def _is_instance(m: Machine, value: Any, classes: Any) -> bool:
    if isinstance(classes, tuple) or isinstance(classes, types.UnionType) or typing.get_origin(classes) is typing.Union:
        return any(_is_instance(m, value, cls) for cls in (classes if isinstance(classes, tuple) else classes.__args__))
    try:
        issubclass(int, classes)
    except TypeError:  # Such as a protocol with data, which looks at the instance.
        raise Refusal("the class of this `isinstance` cannot tell its subclasses", "use `hasattr`") from None
    if is_tensor(value):
        if type(classes) is type(torch.FloatTensor):
            return value.dtype.value == str(classes.dtype).removeprefix("torch.") and classes.is_cuda == (
                value.device != "cpu"
            )
        classes = torch.Tensor if classes is torch.autograd.Variable else classes
        if issubclass(torch.Tensor, classes) or not issubclass(torch.nn.Parameter, classes):
            return issubclass(torch.Tensor, classes)
        is_parameter = issubclass(tensors.python_class(m, value), classes)
        if not is_parameter and m.frame.code.is_internal:  # `Module.__setattr__` asks it of every value.
            m.identities.require_no_parameter(value)
        elif not is_parameter:
            m.identities.assume_plain(value, None)
        return is_parameter
    reflection.guard_subclass(m, class_of(value), classes)
    if isinstance(value, (Value, Record, Entity, tuple)) or m.heap.is_fresh(value):
        return issubclass(tensors.python_class(m, value), classes)
    return isinstance(value, classes)


@builtin(isinstance)
def _isinstance(m: Machine, value: Any, classes: Any) -> Any:
    classes = m.concrete(classes)
    if (test := attributes.of_metaclass(m, classes, "__instancecheck__")) is not MISSING:
        return calls.call(m, prelude.library.is_instance_by, (test, value, classes))
    listed = classes if isinstance(classes, tuple) else ()
    if any(attributes.of_metaclass(m, cls, "__instancecheck__") is not MISSING for cls in listed):
        return calls.call(m, prelude.library.is_instance_of_any, (value, classes))
    try:
        isinstance(None, classes)
    except TypeError as error:  # As for a `TypedDict`, or for what is no class.
        if not (isinstance(classes, tuple) or is_stand_in(classes) or m.heap.is_fresh(classes)):
            m.throw(TypeError, *error.args)
    if any(type(option) in (Choice, Unknown) for _, option in options_of(m.refine(value))):
        value = m.concrete(value)
    return m.satisfies(value, lambda option: _is_instance(m, option, classes))


builtin(callable)(lambda m, value: attributes.lookup(m, class_of(m.concrete(value)), "__call__") is not MISSING)
builtin(intrinsics.has_class)(lambda m, value, classes: m.satisfies(value, lambda x: class_of(x) in classes))
builtin(intrinsics.is_items_view)(lambda m, value: type(value := m.concrete(value)) is View and value.label == "items")
builtin(intrinsics.may_be_same)(lambda m, a, b: m.identities.may_be_same(m.concrete(a), m.concrete(b)))
builtin(intrinsics.certainly_same)(lambda m, a, b: m.identities.certainly_same(m.refine(a), m.refine(b)))
builtin(intrinsics.require)(lambda m, condition, cause: m.require(operators.truth(m, condition), cause))
builtin(typing.cast)(lambda m, hint, value: value)


@builtin(type)
def _type(m: Machine, value: Any, *rest: Any) -> Any:
    if rest:
        raise Refusal("a class is made by calling `type`")
    found = tensors.python_class(m, value := m.concrete(value))
    if found is torch.Tensor and not (
        m.frame.code.is_internal or authorship.is_library(m.frame.globals.get("__name__"))
    ):
        m.identities.assume_plain(value, None)
    return found


@builtin(id)
def _id(m: Machine, value: Any) -> Any:
    value = m.concrete(value)
    if row := m.heap.row(value):
        return row[0].number(row[1])
    if is_tensor(value):
        return m.identities.address(value)
    if m.frame.code.is_internal:  # `deepcopy` only asks whether it has met the object, and may take one for two.
        m.outside.distinct[id(value)] = value
    else:
        copies.require_original(m, value)
        m.pools.request([value] if m.loops and m.is_transient(value) else [])  # It is another one in each trip.
        m.outside.identify(value)
    m.heap.objects.setdefault(id(value), value)  # So that no later object has the same number.
    return id(value)


@builtin(intrinsics.address)
def _address(m: Machine, value: Any) -> Any:
    value = m.concrete(value)
    if is_tensor(value) or isinstance(value, (Record, Entity)):
        raise Refusal(f"a `{class_of(value).__name__}` is among keys that are known only at run time", "use numbers")
    if m.is_transient(value) and not m.heap.row(value):  # It may be another object in each trip of a loop.
        m.heap.put((id(value), COPIED), True)
    copies.require_original(m, value)
    m.outside.identify(value)
    return _id(m, value)


@builtin(len)
def _len(m: Machine, value: Any) -> Any:
    return operators.special(m, value, "__len__")


@builtin(getattr)
def _getattr(m: Machine, owner: Any, name: Any, default: Any = MISSING) -> Any:
    name = constants.known(m, name, "the name of an attribute")
    if default is MISSING:
        return attributes.get(m, owner, name)
    return variables.present(m, attributes.find(m, owner, name), lambda: default)


@builtin(hasattr)
def _hasattr(m: Machine, owner: Any, name: Any) -> Any:
    name, owner = constants.known(m, name, "the name of an attribute"), m.concrete(owner)
    if is_tensor(owner) and hasattr(torch.Tensor, name):
        return True
    absent = [guard for guard, found in options_of(m.refine(attributes.find(m, owner, name))) if found is MISSING]
    return ops.apply("not", absent[0]) if absent else True


@builtin(setattr, delattr)
def _setattr(m: Machine, owner: Any, name: Any, value: Any = MISSING) -> None:
    attributes.assign(m, owner, constants.known(m, name, "the name of an attribute"), value)


_BUILT_IN = (*BASES.values(), BaseException, types.SimpleNamespace, collections.defaultdict)


@builtin(*(method for cls in _BUILT_IN for method in methods("__getattribute__", cls)))
def _getattribute(m: Machine, owner: Any, name: str) -> Any:
    return variables.present(m, attributes.generic(m, owner, name), lambda: attributes.absent(m, owner, name))


builtin(*methods("__setattr__", *_BUILT_IN), *methods("__delattr__", *_BUILT_IN))(attributes.generic_assign)
builtin(*methods("__new__", *(cls for cls in _BUILT_IN if cls not in (tuple, range, slice, frozenset))))(calls.allocate)
builtin(type.__dict__["__call__"])(calls.construct)
builtin(type.__setattr__, type.__delattr__)(lambda m, cls, name, value=MISSING: m.heap.write(cls, name, value))
builtin(type.__instancecheck__)(lambda m, cls, value: cls in tensors.python_class(m, m.concrete(value)).__mro__)
builtin(object.__init__)(lambda m, owner, *args, **kwargs: None)
builtin(object.__eq__)(lambda m, a, b: operators.identical(m, a, b) or NotImplemented)
builtin(BaseException.with_traceback)(lambda m, error, traceback: error)
builtin(dataclasses.fields)(
    lambda m, x: constants.compute(m, dataclasses.fields, (x if isinstance(x, type) else class_of(m.concrete(x)),), {})
)
builtin(dataclasses.is_dataclass)(
    lambda m, x: dataclasses.is_dataclass(x if isinstance(x, type) else class_of(m.concrete(x)))
)


def _initialise_error(m: Machine, error: Any, /, *args: Any, **named: Any) -> None:
    fields = {"args": args, **named}
    if isinstance(error, (StopIteration, SystemExit)) and args:
        fields["value" if isinstance(error, StopIteration) else "code"] = args[0]
    elif isinstance(error, ImportError) and len(args) == 1:
        fields["msg"] = args[0]
    elif isinstance(error, OSError) and len(args) == 2:
        fields["errno"], fields["strerror"] = args
    for name, value in fields.items():
        m.heap.write(error, name, value)


for _class in vars(sys.modules["builtins"]).values():
    if isinstance(_class, type) and issubclass(_class, BaseException):
        builtin(*methods("__init__", _class))(_initialise_error)


@builtin(vars)
def _vars(m: Machine, owner: Any) -> Any:
    return variables.present(
        m, attributes.find(m, owner, "__dict__"), lambda: m.throw(TypeError, "vars() argument must have __dict__")
    )


@builtin(weakref.ref.__call__)
def _referent(m: Machine, reference: Any) -> Any:
    source = m.outside.source(reference)
    return m.outside.adopt(reference(), source.step(source.path.call(), "()"))


@builtin(intrinsics.answer_of)
def _answer_of(m: Machine, function: Any, *args: Any) -> Any:
    try:
        given = [constants.real(m, arg, insist=True, objects=True) for arg in args]
    except constants.NotConstant:
        raise Refusal("this argument must be known at capture time", "use a constant here") from None
    m.outside.identify(function)
    return m.outside.adopt(function(*given), m.outside.call(function, *given, label=calls.name_of(function)))


@builtin(sys.exception)
def _exception(m: Machine) -> Any:
    """The caller may be handling one."""
    if m.handling:
        return m.handling[-1]
    if sys.exception() is not None:
        raise Refusal("the program asks for the exception that its caller is handling", "pass what it needs of that")
    return _answer_of(m, sys.exception)


@builtin(globals)
def _globals(m: Machine) -> Any:
    return m.frame.globals


@builtin(super)
def _super(m: Machine, *given: Any) -> Super:
    if given:
        return Super(*map(m.concrete, given))
    cell = m.heap.read(m.frame, "__class__")
    if cell is MISSING:
        m.throw(RuntimeError, "super(): __class__ cell not found")
    return Super(m.heap.read(cell, CONTENTS), m.concrete(variables.load(m, m.frame.code.parameters[0])))


for _class in (property, staticmethod, classmethod):
    builtin(_class)(lambda m, function, kind=_class: kind(function))
builtin(property.__init__)(lambda m, made, *args: property.__init__(made, *args))
builtin(property.setter)(lambda m, found, function: property(found.fget, function))
builtin(types.MethodType)(lambda m, function, owner: Method(function, owner))


@builtin(dataclasses.dataclass)
def _dataclass(m: Machine, cls: Any = None, /, **options: Any) -> Any:
    if cls is None:
        return calls.call(m, functools.partial, (dataclasses.dataclass,), options)
    if not m.heap.is_fresh(cls) or options.get("slots"):
        raise Refusal("this use of `dataclass` inside compiled code is not supported", "define the class outside")
    m.heap.fields[id(cls)] = dict(vars(dataclasses.dataclass(cls, **options)))
    return cls


# Iteration


@builtin(iter)
def _iter(m: Machine, iterable: Any, *sentinel: Any) -> Any:
    if sentinel:
        return DECLINED
    before = m.heap.now()
    made = iteration.iterator(m, iterable)
    if type(made) is iteration.Cursor and m.heap.is_newer(made, before) and not m.frame.code.is_internal:
        m.heap.write(made, "stays_ended", isinstance(m.heap.read(made, "source"), list))
    return made


def _stop_if_done(m: Machine, it: Any, item: Any, default: Any = MISSING) -> Any:
    def stop(result: Any) -> None:
        exceptions.raise_value(m, calls.call(m, StopIteration, () if result is None else (result,)))

    def ended() -> Any:
        return default if default is not MISSING else m.each(m.each(it, lambda x: generators.take_result(m, x)), stop)

    done = [guard for guard, option in options_of(m.refine(item)) if option is DONE]
    return m.fork(done[0], ended, lambda: m.refine(item)) if done else item


@builtin(next, types.GeneratorType.__next__, iteration.Cursor.stands_for.__next__)
def _next(m: Machine, it: Any, default: Any = MISSING) -> Any:
    return _stop_if_done(m, it, iteration.next_item(m, it), default)


builtin(types.GeneratorType.send)(lambda m, it, value: _stop_if_done(m, it, generators.resume(m, it, normal(value))))
builtin(types.GeneratorType.close)(generators.close)
builtin(intrinsics.result_of)(lambda m, it: generators.take_result(m, m.concrete(it)))


@builtin(types.GeneratorType.throw)
def _throw(m: Machine, it: Any, error: Any, value: Any = None, traceback: Any = None) -> Any:
    error, value = m.concrete(error), m.concrete(value)
    if isinstance(error, type):
        error = value if isinstance(value, error) else calls.call(m, error, () if value is None else (value,))
    return _stop_if_done(m, it, generators.resume(m, it, Status(error, label="raise")))


@builtin(zip)
def _zip(m: Machine, *iterables: Any, strict: Any = False) -> Any:
    sources, iterators = (
        zip(*(iteration.private_source(m, iterable) for iterable in iterables), strict=True) if iterables else ((), ())
    )
    fit = sources and all(source is not None for source in sources)
    if fit and strict:
        lengths = [iteration.length(m, source) for source in sources]
        fit = all(m.decide(ops.apply("eq", lengths[0], other)) for other in lengths[1:])
    return (
        iteration.over(m, iteration.Zipped(*sources))
        if fit
        else calls.call(m, prelude.iterables.zip_iterators, (iterators, strict))
    )


@builtin(enumerate)
def _enumerate(m: Machine, iterable: Any, start: Any = 0) -> Any:
    source, it = iteration.private_source(m, iterable)
    if source is None:
        return calls.call(m, prelude.iterables.count_items, (it, start))
    return iteration.over(m, iteration.Counted(source, numbers.index(m, start)))


@builtin(reversed)
def _reversed(m: Machine, sequence: Any) -> Any:
    sequence = m.concrete(sequence)
    if is_tensor(sequence) or isinstance(
        attributes.lookup(m, class_of(sequence), "__reversed__"), (types.FunctionType, Closure)
    ):
        return operators.special(m, sequence, "__reversed__")
    if iteration.is_iterator(sequence) or isinstance(sequence, set):
        m.throw(TypeError, f"'{class_of(sequence).__name__}' object is not reversible")
    has_own_order = attributes.is_written_in_python(m, sequence, "__iter__")
    if has_own_order and not isinstance(sequence, dict):
        sequence = m.concrete(calls.call(m, prelude.iterables.by_position, (sequence,)))
    source, it = iteration.private_source(m, sequence)
    source = calls.call(m, list, (it,)) if source is None else source
    return iteration.over(m, iteration.Reversed(source, iteration.length(m, source)))


# The `operator` module


for _op, _name in operators.BINARY.items():
    builtin(getattr(operator, f"__{_name}__"))(lambda m, a, b, op=_op: operators.binary(m, op, a, b))
    builtin(getattr(operator, f"__i{_name}__"))(lambda m, a, b, op=_op: operators.binary(m, op, a, b, True))
for _op, _name in {
    **{op: names[0] for op, names in operators.COMPARISONS.items()},
    ast.Is: "is_",
    ast.IsNot: "is_not",
}.items():
    builtin(getattr(operator, _name))(lambda m, a, b, op=_op: operators.compare(m, op, a, b))
for _op, _name in operators.UNARY.items():
    builtin(getattr(operator, _name))(lambda m, a, op=_op: operators.unary(m, op, a))
builtin(operator.getitem)(operators.get_item)
builtin(operator.setitem)(operators.set_item)
