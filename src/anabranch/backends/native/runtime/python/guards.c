/* Checks the guards of a capture, from the table that guards/native.py makes. One copy per process.
 * Every variable owns its object: other threads, and any Python that a guard runs, may drop what it was read from. */
#include <stdlib.h>

#include "python.h"

API PyObject *PyObject_CallNoArgs(PyObject *);
API int PyDict_GetItemRef(PyObject *, PyObject *, PyObject **); /* Null before Python 3.13. */

enum { OPERAND, ENTRY, NAMESPACE, ATTRIBUTE, CELL, ITEM, TYPE, APPLY, CALL, TUPLE, VERSIONED_ENTRY };
enum { IS, IS_NOT, EQUALS, SAME, IN, EMPTY, TENSOR, KEEP, BLOCK };
enum { FEW_VARIABLES = 512 };

/* An instruction fetches a value from `a` and `b`, and then keeps it or tests it with `c`.
 * An operand is the address of a constant, or twice the number of a variable plus one.
 * `version` is the last one seen of the dict `a`. Dicts have versions only under the GIL, which makes it safe to set. */
typedef struct {
    i64 a, b, c;
    uint64_t version;
    i32 count;
    i16 fetch, use;
} instruction;

typedef struct {
    instruction *instructions;
    i64 count, variables, version_offset;
    PyObject *missing, *same, *ordered_dict;
} table;

typedef struct {
    const table *table;
    PyObject **variables;
    i64 kept;
} state;

static inline PyObject *operand(const state *s, i64 code) {
    return code & 1 ? s->variables[code >> 1] : (PyObject *)(intptr_t)code;
}

static inline uint64_t version_of(const state *s, PyObject *dict) {
    return *(const uint64_t *)((const char *)dict + s->table->version_offset);
}

/* In every build of CPython, an object's head ends with its class, and a dict goes on with its length. */
static inline PyObject *class_of(const state *s, PyObject *object) {
    return ((PyObject **)((char *)object + s->table->version_offset))[-2];
}

static inline ssize length_of(const state *s, PyObject *dict) {
    return ((const ssize *)((const char *)dict + s->table->version_offset))[-1];
}

/* Without the GIL, a borrowed entry may be gone before it can be kept. */
static inline PyObject *entry(const state *s, PyObject *dict, PyObject *key) {
    PyObject *found;
    if (PyDict_GetItemRef) PyDict_GetItemRef(dict, key, &found);
    else found = another(PyDict_GetItemWithError(dict, key));
    return found || PyErr_Occurred() ? found : another(s->table->missing);
}

/* `c` remembers the entry without owning it. No two states of any dicts have one version, so the dict still has it. */
static inline PyObject *versioned_entry(const state *s, instruction *at, PyObject *dict, PyObject *key) {
    uint64_t version = version_of(s, dict);
    if (version == at->version && at->c) return another((PyObject *)(intptr_t)at->c);
    PyObject *found = entry(s, dict, key);
    at->version = version, at->c = (intptr_t)found;
    return found;
}

static PyObject *tuple_of(const state *s, const i64 *operands, int count) {
    PyObject *made = PyTuple_New(count);
    for (int place = 0; made && place < count; place++)
        PyTuple_SetItem(made, place, another(operand(s, operands[place])));
    return made;
}

/* A new reference, except to an OPERAND. */
static inline PyObject *fetch(const state *s, instruction *at) {
    PyObject *a = operand(s, at->a), *b = (PyObject *)(intptr_t)at->b;
    switch (at->fetch) {
    case OPERAND: return a;
    case ENTRY: return entry(s, a, b);
    case VERSIONED_ENTRY: return versioned_entry(s, at, a, b);
    case NAMESPACE: return PyObject_GenericGetDict(a, NULL);
    case ATTRIBUTE:
    case CELL: return PyObject_GetAttr(a, b);
    case ITEM: return PyObject_GetItem(a, b);
    case TYPE: return PyObject_Type(a);
    case APPLY: return PyObject_CallFunctionObjArgs(b, a, NULL);
    case CALL: return PyObject_CallNoArgs(a);
    default: return tuple_of(s, (const i64 *)(intptr_t)at->b, at->count);
    }
}

/* The facts are the device, the dtype, the rank and the sizes. All but the rank may be -1, for anything. */
static int is_such_a_tensor(PyObject *value, const i64 *facts) {
    ab_description x;
    if (ab_describe(value, &x) || x.rank != facts[2]) return 0;
    if ((facts[0] >= 0 && facts[0] != x.device) || (facts[1] >= 0 && facts[1] != (x.kind << 8 | x.bits))) return 0;
    for (int axis = 0; axis < x.rank; axis++)
        if (facts[3 + axis] >= 0 && facts[3 + axis] != x.sizes[axis]) return 0;
    return 1;
}

static int is_same(const state *s, PyObject *first, PyObject *second) {
    PyObject *answer = PyObject_CallFunctionObjArgs(s->table->same, first, second, NULL);
    int holds = answer && PyObject_IsTrue(answer) == 1;
    return Py_DecRef(answer), holds;
}

static inline int passes(const state *s, const instruction *at, PyObject *value) {
    if (at->use == TENSOR) return is_such_a_tensor(value, (const i64 *)(intptr_t)at->c);
    if (at->use == EMPTY) return PyObject_IsTrue(value) == 0;
    PyObject *c = operand(s, at->c);
    switch (at->use) {
    case IS: return value == c;
    case IS_NOT: return value != c;
    case EQUALS: return PyObject_RichCompareBool(value, c, Py_EQ) == 1;
    case IN: return PySequence_Contains(c, value) == 1;
    default: return value == c || is_same(s, value, c);
    }
}

static void release_variables(state *s, i64 kept) {
    while (s->kept > kept) Py_DecRef(s->variables[--s->kept]);
}

/* The commonest tests need no call: of a module's class, and that one of its tables of hooks is still empty. */
static inline int holds_at_sight(const state *s, const instruction *at) {
    if (at->fetch == TYPE && at->use == IS) return class_of(s, operand(s, at->a)) == operand(s, at->c);
    if (at->fetch != VERSIONED_ENTRY || at->use != EMPTY) return 0;
    PyObject *entry = (PyObject *)(intptr_t)at->c;
    if (!entry || version_of(s, operand(s, at->a)) != at->version) return 0;
    return class_of(s, entry) == s->table->ordered_dict && !length_of(s, entry);
}

static int all_hold(state *s, instruction *at, const instruction *end) {
    for (; at < end; at++) {
        if (holds_at_sight(s, at)) continue;
        if (at->use == BLOCK) {
            uint64_t version = version_of(s, operand(s, at->a));
            if (version != at->version || !version) {
                i64 kept = s->kept;
                if (!all_hold(s, at + 1, at + 1 + at->count)) return 0;
                release_variables(s, kept);
                at->version = version;
            }
            at += at->count;
            continue;
        }
        PyObject *value = fetch(s, at);
        if (!value) return 0;
        if (at->use == KEEP) {
            s->variables[s->kept++] = value;
            continue;
        }
        int holds = passes(s, at, value);
        if (at->fetch != OPERAND) Py_DecRef(value);
        if (!holds) return 0;
    }
    return 1;
}

/* check(args, kwargs) gives the last variable if all guards hold, and else asks the checker in Python.
 * `self` is a tuple: the table's address, that checker, and what the table points to. */
static PyObject *check(PyObject *self, PyObject *const *arguments, ssize count) {
    if (count != 2) return PyErr_SetString(PyExc_TypeError, "check takes two arguments"), NULL;
    PyObject *few[FEW_VARIABLES], *answer = NULL;
    const table *t = PyLong_AsVoidPtr(PyTuple_GetItem(self, 0));
    state s = {t, t->variables <= FEW_VARIABLES ? few : malloc(t->variables * sizeof *few), 2};
    if (s.variables) {
        s.variables[0] = arguments[0], s.variables[1] = arguments[1];
        if (all_hold(&s, t->instructions, t->instructions + t->count)) answer = s.variables[--s.kept];
        release_variables(&s, 2);
        if (s.variables != few) free(s.variables);
    }
    if (!answer && (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception))) {
        PyErr_Clear();
        answer = PyObject_CallFunctionObjArgs(PyTuple_GetItem(self, 1), arguments[0], arguments[1], NULL);
    }
    return answer;
}

PyObject *ab_guards_function(PyObject *self) {
    static PyMethodDef definition = {"check", check, METH_FASTCALL, NULL};
    return PyCFunction_NewEx(&definition, self, NULL);
}
