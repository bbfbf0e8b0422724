/* The state of one call from Python, which python.c runs and objects.c converts the values of. */
#ifndef AB_CALL_H
#define AB_CALL_H

#include "inputs.h"
#include "python.h"

/* A loaded program. `sizes` has, for each word of the inputs, the size or int that it must hold, or -1, or -2 - w
 * if it must equal word w.
 * In the place of a tensor's data, 1 says that the tensor must be defined. */
typedef struct {
    const ab_program *program;
    void *const *constants;
    void **caches;
    const i64 *sizes;
    const ab_site *sites;
    const i64 *written; /* The places of the inputs that it may write. */
    i64 input_words, result_words, written_count;
} instance;

/* The items of the tuple that describes a kind of array. For each dtype two makers of empty arrays follow them: one
 * without arguments for rank 0, and one that takes the sizes one by one. */
enum { ROW_MAJOR, SEED, ADOPT, TENSOR_CLASS, CHANGED, MAKERS };

/* From which size on a tensor is handed over instead of copied. The caller may want to resize a result. */
#define LARGE_RESULT (1 << 20)
#define LARGE_HELD (32 << 10)
#define NEVER INT64_MAX

typedef struct {
    ab_inputs memory; /* First, for `ab_input`. */
    ab_context *cx;
    const instance *code;
    PyObject *arrays, *sites, *commit, *inputs, *kept, *failure[3];
    const ab_word *input_row;
    void *thread;
    int demands;
} call;

/* What `attempt` demands of the inputs, besides that they fit. */
enum { ROW_MAJOR_AND_APART = 1, DEFINED = 2 };

static inline int refuse(PyObject *kind, const char *message) { return PyErr_SetString(kind, message), 1; }

static inline int out_of_memory(call *c) { return refuse(PyExc_RuntimeError, c->cx->error.message); }

/* Keep an object alive until the call ends. */
static inline int keep(call *c, PyObject *object) {
    return (!c->kept && !(c->kept = PyList_New(0))) || PyList_Append(c->kept, object);
}

static inline int is_float(char dtype) { return dtype == 'f' || dtype == 'd' || dtype == 'h' || dtype == 'b'; }

/* The truth of a new reference. A null one gives -1. */
static inline int truth(PyObject *object) {
    int answer = object ? PyObject_IsTrue(object) : -1;
    return Py_DecRef(object), answer;
}

static inline i64 bytes_of(const char *type, const ab_word *row) {
    i64 bytes = ab_itemsize(*type);
    for (int axis = 0; axis < type[1] - '0'; axis++) bytes *= row[2 + axis].i64;
    return bytes;
}

#pragma GCC visibility push(hidden)
void prepare_objects(void);

/* The data and, if wanted, the sizes of an array. Gives 1 on an error, and 2 if it is not row-major. With `is_strict`,
 * nor is an image of one channel or one pixel whose strides say channels-last, as those decide a convolution's. */
int inspect(PyObject *array, const char *type, void **data, ab_word *sizes, int is_strict);

/* Fill zeroed words from a tuple. Without `copy` they point into it. On failure they still own what they hold. */
int read_row(call *c, const char *types, PyObject *tuple, ab_word *row, int copy);

/* A tensor of at least `large` bytes is handed over, and from `first_held` on a list stays native. */
PyObject *make_value(call *c, const char *type, const ab_word *row, i64 large);
PyObject *make_row(call *c, const char *types, const ab_word *row, i64 first_held, i64 large);
#pragma GCC visibility pop

#endif
