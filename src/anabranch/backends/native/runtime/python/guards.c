/* Runs the guards of a capture from the table that jit/guard_table.py makes. One copy per process. */
#include <stdlib.h>

#include "python.h"

enum { SAME, GET, SPACE, ATTRIBUTE, ITEM, TYPE, APPLY, CALL, NEW_TUPLE };
enum { KEEP, PUT, IS, EQUAL, IN, TRUE, FALSE, TENSOR };
enum { FEW_VARIABLES = 64 };

/* A step fetches a value from `a` and `b`, and then keeps or tests it with `c` and `number`.
 * An operand is the address of a constant, or twice the number of a variable plus one. */
typedef struct {
    i64 a, b, c;
    i32 number;
    i16 fetch, use;
} step;

/* After the `step_count` steps come those of the watches. Those up to `end` read one dict, so they hold
 * while its version is the one that they last saw. */
typedef struct {
    const uint64_t *version; /* Null where dicts have none. */
    uint64_t seen;
    i64 end;
} watch;

typedef struct {
    i64 step_count, watch_count, hint_count, variables;
    const step *steps;
    watch *watches;
    void *const *hints;
    PyObject *missing;
} table;

typedef struct {
    PyObject **variables;
    i64 kept;
} state;

static inline PyObject *operand(const state *s, i64 code) {
    return code & 1 ? s->variables[code >> 1] : (PyObject *)(intptr_t)code;
}

/* The value of SAME and GET is borrowed. */
static inline PyObject *fetch(const table *t, const state *s, const step *at) {
    PyObject *a = operand(s, at->a), *b = operand(s, at->b), *found;
    switch (at->fetch) {
    case SAME: return a;
    case GET: return (found = PyDict_GetItemWithError(a, b)) || PyErr_Occurred() ? found : t->missing;
    case SPACE: return PyObject_GenericGetDict(a, NULL);
    case ATTRIBUTE: return PyObject_GetAttr(a, b);
    case ITEM: return PyObject_GetItem(a, b);
    case TYPE: return PyObject_Type(a);
    case APPLY: return PyObject_CallFunctionObjArgs(a, b, NULL);
    case CALL: return PyObject_CallObject(a, b);
    default: return PyTuple_New(PyLong_AsLongLong(a));
    }
}

/* The facts are the device, the dtype and the rank, each -1 if it may be anything, and then `count` sizes. */
static int is_such_a_tensor(PyObject *value, const i64 *facts, int count) {
    ab_description x;
    if (ab_describe(value, &x)) return 0;
    i64 found[] = {x.device, x.kind << 8 | x.bits, x.rank};
    for (int fact = 0; fact < 3 + count; fact++)
        if (facts[fact] >= 0 && facts[fact] != (fact < 3 ? found[fact] : x.sizes[fact - 3])) return 0;
    return 1;
}

static inline int use(state *s, const step *at, PyObject *value) {
    if (at->use == TENSOR) return is_such_a_tensor(value, (const i64 *)(intptr_t)at->c, at->number);
    PyObject *c = operand(s, at->c);
    if (at->use == IS) return value == c;
    if (at->use == KEEP) return s->variables[s->kept++] = another(value), 1;
    if (at->use == PUT) return !PyTuple_SetItem(c, at->number, another(value));
    Py_IncRef(value); /* These may run Python code, which may take it out of its dict. */
    int answer = at->use == EQUAL ? PyObject_RichCompareBool(value, c, Py_EQ)
                 : at->use == IN  ? PySequence_Contains(c, value)
                                  : PyObject_IsTrue(value);
    Py_DecRef(value);
    return answer == (at->use != FALSE);
}

static int steps_hold(const table *t, state *s, i64 first, i64 end) {
    for (const step *at = t->steps + first; at < t->steps + end; at++) {
        PyObject *value = fetch(t, s, at);
        int holds = value && use(s, at, value);
        if (at->fetch > GET) Py_DecRef(value);
        if (!holds) return 0;
    }
    return 1;
}

static int all_hold(const table *t, state *s) {
    /* After a large model has run, no cache has any of this. Asked for together, it comes far sooner. */
    for (i64 hint = 0; hint < t->hint_count; hint++) __builtin_prefetch(t->hints[hint], 0, 2);
    i64 first = t->step_count;
    if (!steps_hold(t, s, 0, first)) return 0;
    for (watch *w = t->watches; w < t->watches + t->watch_count; first = w++->end) {
        uint64_t version = w->version ? *w->version : 0;
        if (version && version == w->seen) continue;
        if (!steps_hold(t, s, first, w->end)) return 0;
        w->seen = version;
    }
    return 1;
}

/* enter(args, kwargs) gives the last variable if all steps hold, and else asks the Python function.
 * `self` is a list of one tuple: the table's address, that function, and what the table points to. */
static PyObject *enter(PyObject *self, PyObject *const *arguments, ssize count) {
    if (count != 2) return PyErr_SetString(PyExc_TypeError, "enter takes two arguments"), NULL;
    PyObject *parts = another(PyList_GetItem(self, 0)), *few[FEW_VARIABLES], *answer = NULL;
    const table *t = PyLong_AsVoidPtr(PyTuple_GetItem(parts, 0));
    state s = {.variables = t->variables <= FEW_VARIABLES ? few : malloc(t->variables * sizeof *few), .kept = 2};
    if (s.variables) {
        s.variables[0] = arguments[0], s.variables[1] = arguments[1];
        if (all_hold(t, &s)) answer = s.variables[--s.kept];
        while (s.kept > 2) Py_DecRef(s.variables[--s.kept]);
        if (s.variables != few) free(s.variables);
    }
    if (!answer && (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception))) {
        PyErr_Clear();
        answer = PyObject_CallFunctionObjArgs(PyTuple_GetItem(parts, 1), arguments[0], arguments[1], NULL);
    }
    return Py_DecRef(parts), answer;
}

PyObject *ab_guards_function(PyObject *self) {
    static PyMethodDef definition = {"enter", enter, METH_FASTCALL, NULL};
    return PyCFunction_NewEx(&definition, self, NULL);
}
