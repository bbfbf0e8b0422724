/* The call from Python: the choice of a version, the inputs that it writes, and the hooks of a run.
 * One copy per process.
 */
#include <stdlib.h>
#include <string.h>

#include "call.h"

enum { SAMPLING = 32 };

static PyObject *requires_grad;

static PyObject *error_class(int kind) {
    PyObject *classes[] = {PyExc_IndexError, PyExc_ZeroDivisionError, PyExc_OverflowError, PyExc_ValueError,
                           PyExc_TypeError,  PyExc_RuntimeError,      PyExc_Exception,     PyExc_RecursionError};
    return classes[kind - 1];
}

/* `read` is null, or the words that `read_value` made of this very value without copying it. */
static int add_spans(call *c, const char *type, PyObject *value, const ab_word *read) {
    ab_inputs *memory = &c->memory;
    const char *item = type;
    while (*item == 'L') item++;
    if (*item == 'I' || *item == 'F' || *item == 'B' || (value == NONE && *type == 'L')) return 0;
    if (*type == 'L') {
        PyObject *items = PySequence_Tuple(value);
        int failed = !items || keep(c, items);
        for (ssize place = 0; !failed && place < PyTuple_Size(items); place++)
            failed = add_spans(c, type + 1, PyTuple_GetItem(items, place), NULL);
        return Py_DecRef(items), failed;
    }
    if (memory->count == memory->room) {
        ab_span *longer = realloc(memory->spans, (memory->room = 2 * memory->room + 8) * sizeof *longer);
        if (!longer) return refuse(PyExc_RuntimeError, "can't allocate memory");
        memory->spans = longer;
    }
    ab_span *span = memset(memory->spans + memory->count++, 0, sizeof *span);
    if (value == NONE) return 0;
    if (read && type[1] != '0')
        return span->object = value, span->data = read[1].p, span->bytes = bytes_of(type, read), 0;
    ab_word row[2 + AB_MAX_RANK];
    int failed = inspect(value, type, (void **)&span->data, row + 2, 0);
    if (failed == 2) return refuse(PyExc_TypeError, "a tensor that is written is not row-major");
    return span->object = value, span->bytes = failed ? 0 : bytes_of(type, row), failed;
}

/* Find the memory of the written inputs among `targets`. With demands, fail if it overlaps another input. */
static int find_memory(call *c, PyObject *targets) {
    const instance *code = c->code;
    ssize count = PyTuple_Size(c->inputs), place = 0;
    const char *types[count], *type = code->program->inputs;
    const ab_word *read[count], *row = c->input_row;
    for (; *type && place < count; row += ab_type_words(type), type = ab_next_type(type))
        read[place] = c->demands ? row : NULL, types[place++] = type;
    if (!(targets = PySequence_Tuple(targets))) return 1;
    int failed = keep(c, targets);
    Py_DecRef(targets);
    for (i64 at = 0; !failed && at < code->written_count; at++) {
        PyObject *target = PyTuple_GetItem(targets, code->written[at]);
        c->memory.firsts[at] = c->memory.count;
        failed = !target || add_spans(c, types[code->written[at]], target, read[code->written[at]]);
        types[code->written[at]] = "I";
    }
    c->memory.written = c->memory.count;
    if (!c->demands) return failed;
    while (!failed && place--) failed = add_spans(c, types[place], PyTuple_GetItem(c->inputs, place), read[place]);
    return failed || (ab_inputs_overlap(&c->memory) && refuse(PyExc_TypeError, "inputs overlap"));
}

/* Tell Python which tensors the run has written, so that their versions move. */
static int report_changes(call *c) {
    PyObject *changed = NULL, *answer = NULL;
    int failed = 0;
    for (ab_span *span = c->memory.spans; !failed && span < c->memory.spans + c->memory.written; span++)
        if (span->is_changed && span->object) {
            failed = (!changed && !(changed = PyList_New(0))) || PyList_Append(changed, span->object);
            span->is_changed = 0;
        }
    if (changed && !failed)
        failed = !(answer = PyObject_CallFunctionObjArgs(PyTuple_GetItem(c->arrays, CHANGED), changed, NULL));
    return Py_DecRef(changed), Py_DecRef(answer), failed;
}

/* Hand the new writes and stores to Python. */
static int commit(call *c) {
    ab_run *run = c->cx->run;
    ab_word *row = run->stores;
    PyObject *values = NULL;
    int failed = report_changes(c);
    const char *type = c->code->program->results;
    for (ssize place = 0; *type && !failed && c->commit != NONE;
         place++, row += ab_type_words(type), type = ab_next_type(type)) {
        if (!run->stored[place]) continue;
        PyObject *key = PyLong_FromLongLong(place), *value = make_value(c, type, row, NEVER);
        failed = !key || !value || (!values && !(values = PyDict_New())) || PyDict_SetItem(values, key, value);
        Py_DecRef(key), Py_DecRef(value);
        run->stored[place] = 0;
        if (ab_type_owns(type)) ab_release(c->cx->heap, row->p), row->p = NULL;
    }
    if (values && !failed) {
        PyObject *answer = PyObject_CallFunctionObjArgs(c->commit, values, NULL);
        failed = !answer;
        Py_DecRef(answer);
    }
    Py_DecRef(values);
    return failed;
}

static void forget_failure(call *c) {
    for (int part = 0; part < 3; part++) Py_DecRef(c->failure[part]), c->failure[part] = NULL;
}

static call *enter_python(ab_context *cx) {
    call *c = cx->run->host;
    PyEval_RestoreThread(c->thread);
    return c;
}

static int leave_python(ab_context *cx, call *c, int failed) {
    if (failed) {
        PyObject *failure[3];
        PyErr_Fetch(failure, failure + 1, failure + 2);
        forget_failure(c);
        memcpy(c->failure, failure, sizeof failure);
        ab_raise(cx, AB_HOST_ERROR, "interrupted");
        for (int kind = AB_OTHER_ERROR; kind; kind--)
            if (PyErr_GivenExceptionMatches(*failure, error_class(kind))) cx->error.probed = kind;
    }
    c->thread = PyEval_SaveThread();
    return failed;
}

static PyObject *call_site(call *c, int site, const char *types, const ab_word *row) {
    PyObject *operands = make_row(c, types, row, NEVER, NEVER);
    PyObject *answer = operands ? PyObject_CallFunctionObjArgs(PyTuple_GetItem(c->sites, site), operands, NULL) : NULL;
    return Py_DecRef(operands), answer;
}

/* `gives` begins with '!' where the node has an effect that may look at the program's state. */
static int call_hook(ab_context *cx, int site, const char *types, const ab_word *row, const char *gives,
                     ab_word *results) {
    call *c = cx->run->host;
    if (c->code->sites[site].op != AB_PYTHON)
        return ab_access(cx, c->code->sites + site, &c->memory, types, row, gives, results);
    enter_python(cx);
    int looks = *gives == '!';
    gives += looks;
    if (looks) cx->run->seeded = 0;
    PyObject *answer = looks && commit(c) ? NULL : call_site(c, site, types, row);
    int failed = !answer || read_row(c, gives, answer, results, 1);
    if (failed) ab_release_row(cx->heap, gives, results);
    Py_DecRef(answer);
    return leave_python(cx, c, failed);
}

static int poll_hook(ab_context *cx) {
    call *c = enter_python(cx);
    return leave_python(cx, c, PyErr_CheckSignals() != 0);
}

static int seed_hook(ab_context *cx, uint64_t *generator) {
    call *c = enter_python(cx);
    PyObject *answer = PyObject_CallFunctionObjArgs(PyTuple_GetItem(c->arrays, SEED), NULL);
    for (int word = 0; answer && word < 2; word++) generator[word] = PyLong_AsLongLong(PyTuple_GetItem(answer, word));
    Py_DecRef(answer);
    return leave_python(cx, c, !answer);
}

/* The last of the sites makes the traceback for a place, given the one that the error has so far. */
static void add_frames(call *c, int place) {
    PyObject *kind, *error, *inner, *trace = PyTuple_GetItem(c->sites, PyTuple_Size(c->sites) - 1);
    PyErr_Fetch(&kind, &error, &inner);
    PyObject *number = PyLong_FromLongLong(place);
    PyObject *whole = number ? PyObject_CallFunctionObjArgs(trace, number, inner ? inner : NONE, NULL) : NULL;
    if (whole) Py_DecRef(inner), inner = whole;
    Py_DecRef(number);
    PyErr_Restore(kind, error, inner);
}

static void raise_failure(call *c) {
    ab_error *error = &c->cx->error;
    if (error->kind == AB_HOST_ERROR || c->cx->run->interrupted) {
        if (!commit(c))
            PyErr_Restore(c->failure[0], c->failure[1], c->failure[2]), memset(c->failure, 0, sizeof c->failure);
    } else if (error->kind == AB_SITE_ERROR) {
        if (!commit(c)) call_site(c, error->site, error->types, error->row->words); /* A check's site always raises. */
    } else if (!commit(c)) {
        refuse(error_class(error->kind), error->message);
    }
    if (error->place && PyErr_Occurred()) add_frames(c, error->place);
    ab_clear_error(c->cx);
}

static int fits(const instance *code, const ab_word *row) {
    const char *type = code->program->inputs;
    for (int at = 0, words; *type; at += words, type = ab_next_type(type)) {
        words = ab_type_words(type);
        if (*type == 'I' && code->sizes[at] >= 0 && code->sizes[at] != row[at].i64) return 0;
        if (words > 1 && code->sizes[at + 1] == 1 && !row[at + 1].p) return 0;
        for (int word = at + 2; word < at + words && row[at + 1].p; word++) {
            i64 wanted = code->sizes[word];
            if (wanted != -1 && row[word].i64 != (wanted < 0 ? row[-2 - wanted].i64 : wanted)) return 0;
        }
    }
    return 1;
}

static const instance *instance_at(PyObject *versions, ssize place) {
    return PyLong_AsVoidPtr(PyTuple_GetItem(PyTuple_GetItem(versions, place), 0));
}

/* Run the first of the (instance address, sites) pairs whose sizes fit the inputs. Gives the list of results, or None
 * if none fits. With demands, none fits inputs that fail them or cannot be read. Writes go to `targets`. */
static PyObject *run_first(PyObject *versions, PyObject *arrays, i64 first_held, void *profile, PyObject *given,
                           PyObject *commit, PyObject *targets, int demands) {
    PyObject *answer = NULL;
    ab_context context;
    call c = {.cx = &context, .code = instance_at(versions, 0), .arrays = arrays, .commit = commit, .demands = demands};
    ab_run run = {.call = call_hook, .poll = poll_hook, .seed = seed_hook, .host = &c};
    if (ab_enter(&context, &run, NULL)) return out_of_memory(&c), NULL;
    context.is_private = 1;

    /* One zeroed block holds the inputs, the results, the stores and their flags. */
    const ab_program *program = c.code->program;
    i64 ins = c.code->input_words, outs = c.code->result_words, bytes = (ins + 2 * outs) * sizeof(ab_word) + outs;
    ab_block *room;
    ab_word *inputs = ab_new(&context, &room, bytes);
    if (!inputs) return out_of_memory(&c), NULL;
    memset(inputs, 0, bytes);
    ab_word *results = inputs + ins;
    c.input_row = inputs, run.stores = results + outs, run.stored = (char *)(run.stores + outs);

    int failed = !(c.inputs = PySequence_Tuple(given)) || read_row(&c, program->inputs, c.inputs, inputs, 0);
    ssize place = 0, options = PyTuple_Size(versions);
    while (!failed && place < options && !fits(c.code = instance_at(versions, place), inputs)) place++;
    i64 firsts[c.code->written_count + 1];
    c.memory.firsts = firsts, c.memory.sites = c.code->sites;
    if (!failed && place < options && c.code->written_count) failed = find_memory(&c, targets);
    if (failed || place == options) {
        ab_release_row(context.heap, program->inputs, inputs);
        if (failed && demands && PyErr_ExceptionMatches(PyExc_Exception)) failed = 0, PyErr_Clear();
        answer = failed ? NULL : another(NONE);
    } else {
        c.sites = PyTuple_GetItem(PyTuple_GetItem(versions, place), 1);
        run.constants = c.code->constants, run.caches = c.code->caches, run.max_depth = Py_GetRecursionLimit();
        run.profile = profile;
        c.thread = PyEval_SaveThread();
        failed = c.code->program->main(&context, inputs, results);
        PyEval_RestoreThread(c.thread);
        if (failed) raise_failure(&c);
        else failed = report_changes(&c);
        ab_release_row(context.heap, program->results, run.stores);
        if (!failed) answer = make_row(&c, program->results, results, first_held, LARGE_RESULT);
        ab_release_row(context.heap, program->results, results);
        forget_failure(&c);
    }
    ab_release(context.heap, room);
    free(c.memory.spans);
    ab_trim();
    Py_DecRef(c.inputs), Py_DecRef(c.kept);
    return answer;
}

/* Whether the next call of general code goes through `run`. A plain count might keep meeting the same one of several
 * programs. */
static _Thread_local struct {
    uint32_t noise, is_due;
} sampling;

/* run(versions, arrays, first_held, profile, inputs, commit, targets) */
static PyObject *run_program(PyObject *self, PyObject *const *given, ssize count) {
    (void)self;
    if (count != 7) return refuse(PyExc_TypeError, "run takes seven arguments"), NULL;
    sampling.is_due = 0;
    void *profile = given[3] == NONE ? NULL : PyLong_AsVoidPtr(given[3]);
    return run_first(given[0], given[1], PyLong_AsLongLong(given[2]), profile, given[4], given[5], given[6], 0);
}

/* Whether autograd has to reach a tensor in the value, or -1 on an error. */
static int needs_gradient(const char *type, PyObject *value) {
    const char *item = type + strspn(type, "L");
    if (value == NONE || !is_float(*item)) return 0;
    if (item == type) return truth(PyObject_GetAttr(value, requires_grad));
    PyObject *items = PySequence_Tuple(value);
    int found = items ? 0 : -1;
    for (ssize place = 0; !found && place < PyTuple_Size(items); place++)
        found = needs_gradient(type + 1, PyTuple_GetItem(items, place));
    return Py_DecRef(items), found;
}

static int any_needs_gradient(PyObject *is_enabled, const char *type, PyObject *inputs) {
    int found = truth(PyObject_CallObject(is_enabled, NULL));
    if (found <= 0) return found;
    found = 0;
    for (ssize place = 0; *type && !found; place++, type = ab_next_type(type)) {
        PyObject *input = PySequence_GetItem(inputs, place);
        found = input ? needs_gradient(type, input) : -1;
        Py_DecRef(input);
    }
    return found;
}

/* A condition is (dict, key, object) or (function, equal result). Gives -1 on an error. */
static int is_broken(PyObject *condition) {
    PyObject *first = PyTuple_GetItem(condition, 0), *second = PyTuple_GetItem(condition, 1);
    if (PyTuple_Size(condition) == 3) return PyDict_GetItemWithError(first, second) != PyTuple_GetItem(condition, 2);
    PyObject *result = PyObject_CallObject(first, NULL);
    int same = result ? PyObject_RichCompareBool(result, second, Py_EQ) : -1;
    return Py_DecRef(result), same < 0 ? -1 : !same;
}

/* attempt(inputs[, commit]) is `run` for the plainest call, and gives None for any other. `self` is a list: the
 * versions, the arrays, a function that says whether gradients may be needed, a list whose item is a tuple of
 * conditions that must hold, whether all inputs must be defined, and the versions with general code after them. Now and
 * then it leaves that code out, so that the caller sees which sizes come. */
static PyObject *attempt(PyObject *self, PyObject *const *given, ssize count) {
    if (count != 1 && count != 2) return refuse(PyExc_TypeError, "attempt takes one or two arguments"), NULL;
    int demands = ROW_MAJOR_AND_APART | DEFINED * PyObject_IsTrue(PyList_GetItem(self, 4));
    PyObject *commit = count == 2 ? given[1] : NONE;
    sampling.is_due |= (sampling.noise = sampling.noise * 1664525 + 1013904223) < UINT32_MAX / SAMPLING;
    PyObject *conditions = PySequence_GetItem(PyList_GetItem(self, 3), 0);
    PyObject *versions = PySequence_GetItem(self, sampling.is_due ? 0 : 5);
    PyObject *answer;
    int declines = !PyTuple_Size(versions);
    for (ssize place = PyTuple_Size(conditions); place-- && !declines;)
        declines = is_broken(PyTuple_GetItem(conditions, place));
    Py_DecRef(conditions);
    if (!declines)
        declines = any_needs_gradient(PyList_GetItem(self, 2), instance_at(versions, 0)->program->inputs, *given);
    if (declines) answer = declines < 0 ? NULL : another(NONE);
    else answer = run_first(versions, PyList_GetItem(self, 1), INT64_MAX, NULL, *given, commit, *given, demands);
    return Py_DecRef(versions), answer;
}

/* `run` for None, and else `attempt`. */
PyObject *ab_python_function(PyObject *self) {
    static PyMethodDef definitions[] = {{"run", run_program, METH_FASTCALL, NULL},
                                        {"attempt", attempt, METH_FASTCALL, NULL}};
    prepare_objects();
    if (!requires_grad) requires_grad = PyUnicode_InternFromString("requires_grad");
    return PyCFunction_NewEx(definitions + (self != NONE), self, NULL);
}
