/* Python's objects as rows of words, and rows as new objects. One copy per process. */
#include <stdlib.h>
#include <string.h>

#include "call.h"
#include "thread_pool.h"

enum { COPIED_PIECE = 256 << 10 };

#define HELD "anabranch list"

static PyObject *is_neg;
static ab_word nothing;

void prepare_objects(void) {
    if (!is_neg) is_neg = PyUnicode_InternFromString("is_neg");
}

/* DLPack's `DLManagedTensorVersioned`, followed by its sizes and strides. */
typedef struct lent {
    uint32_t major, minor;
    ab_block *block;
    void (*give_back)(struct lent *);
    uint64_t flags;
    ab_description tensor;
    i64 axes[];
} lent;

/* The start of DLPack's `DLPackExchangeAPI`. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *give;
    int (*take)(lent *, PyObject **);
    int (*describe)(PyObject *, ab_description *);
} exchange;

/* The classes of tensors that have been seen, as a rule `Tensor` and `Parameter`. Threads need no lock for them: a place
 * is claimed once, its table is set before its class, and its class is kept for good. */
enum { KNOWN_CLASSES = 8 };
static struct {
    PyObject *class;
    const exchange *table;
} known[KNOWN_CLASSES];

static const exchange *exchange_of(PyObject *class) {
    static int claimed;
    for (int place = 0; place < KNOWN_CLASSES; place++)
        if (__atomic_load_n(&known[place].class, __ATOMIC_ACQUIRE) == class) return known[place].table;
    PyObject *capsule = PyObject_GetAttrString(class, "__dlpack_c_exchange_api__");
    const exchange *table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_DecRef(capsule);
    while (table && table->major != 1) table = table->older;
    if (!table || !table->describe) return NULL;
    int place = __atomic_load_n(&claimed, __ATOMIC_RELAXED);
    if (place < KNOWN_CLASSES && (place = __atomic_fetch_add(&claimed, 1, __ATOMIC_RELAXED)) < KNOWN_CLASSES)
        known[place].table = table, __atomic_store_n(&known[place].class, another(class), __ATOMIC_RELEASE);
    return table;
}

int ab_describe(PyObject *tensor, ab_description *description) {
    PyObject *class = PyObject_Type(tensor);
    const exchange *table = exchange_of(class);
    Py_DecRef(class);
    if (!table) return refuse(PyExc_TypeError, "an input is neither a tensor nor an array");
    return table->describe(tensor, description) != 0;
}

static int dlpack_kind(char dtype) {
    return dtype == '?' ? 6 : dtype == 'u' ? 1 : dtype == 'b' ? 4 : 2 * is_float(dtype);
}

int inspect(PyObject *array, const char *type, void **data, ab_word *sizes, int is_strict) {
    int rank = type[1] - '0';
    if (PyObject_CheckBuffer(array)) {
        Py_buffer view;
        if (PyObject_GetBuffer(array, &view, PyBUF_ND)) return PyErr_Clear(), 2;
        for (int axis = 0; sizes && axis < rank && axis < view.ndim; axis++) sizes[axis].i64 = view.shape[axis];
        int found = view.ndim;
        *data = view.buf;
        PyBuffer_Release(&view);
        return found != rank && refuse(PyExc_TypeError, "an array has the wrong rank for this program");
    }
    ab_description tensor;
    if (ab_describe(array, &tensor)) return 1;
    if (tensor.rank != rank || tensor.kind != dlpack_kind(*type) || tensor.bits != 8 * ab_itemsize(*type) ||
        tensor.device != AB_DLPACK_CPU)
        return refuse(PyExc_TypeError, "a tensor has the wrong rank, dtype or device for this program");
    *data = tensor.data ? tensor.data + tensor.offset : NULL;
    if (!sizes) return 0;
    i64 count = 1;
    int scattered = 0;
    for (int axis = rank; axis--; count *= tensor.sizes[axis]) {
        sizes[axis].i64 = tensor.sizes[axis];
        scattered |= tensor.sizes[axis] != 1 && tensor.strides[axis] != count;
    }
    if (is_strict && (rank == 4 || rank == 5))
        scattered |= tensor.strides[1] == 1 && tensor.strides[2] * tensor.sizes[2] > 1;
    return count && (scattered || !*data) ? 2 : 0; /* A tensor of zeros may have no memory. */
}

typedef struct {
    char *to;
    const char *from;
    i64 bytes;
} copying;

static void copy_piece(void *context, int64_t piece) {
    const copying *whole = context;
    i64 start = piece * COPIED_PIECE, rest = whole->bytes - start;
    memcpy(whole->to + start, whole->from + start, rest < COPIED_PIECE ? rest : COPIED_PIECE);
}

static void copy_in_parallel(void *to, const void *from, i64 bytes) {
    ab_parallel(copy_piece, &(copying){to, from, bytes}, (bytes + COPIED_PIECE - 1) / COPIED_PIECE, bytes / 16);
}

static int read_tensor(call *c, const char *type, PyObject *array, ab_word *row, int copy) {
    int rank = type[1] - '0';
    void *data;
    PyObject *ordered = NULL;
    int failed = inspect(array, type, &data, rank ? row + 2 : row, !copy && c->demands);
    if (!failed && !PyObject_CheckBuffer(array)) { /* A negative view lies in memory with the other sign. */
        int negated = truth(PyObject_CallMethodObjArgs(array, is_neg, NULL));
        failed = negated < 0 ? 1 : 2 * negated;
    }
    if (failed == 2 && !copy && c->demands) return refuse(PyExc_TypeError, "a tensor is not row-major");
    if (failed == 2) {
        ordered = PyObject_CallFunctionObjArgs(PyTuple_GetItem(c->arrays, ROW_MAJOR), array, NULL);
        failed = !ordered || (!copy && keep(c, ordered)) || inspect(ordered, type, &data, rank ? row + 2 : row, 0);
    }
    i64 bytes = failed ? 0 : bytes_of(type, row);
    if (bytes && !data) failed = refuse(PyExc_TypeError, "a tensor has no data in memory");
    if (!failed && !rank) memcpy(row, data, bytes);
    else if (!failed && !(copy && bytes)) row[1].p = bytes ? data : &nothing;
    else if (!failed && !(row[1].p = ab_new(c->cx, (ab_block **)&row->p, bytes))) failed = out_of_memory(c);
    else if (!failed) copy_in_parallel(row[1].p, data, bytes);
    Py_DecRef(ordered);
    return failed;
}

/* Fill zeroed words from an object. Without `copy` they point into it. On failure they still own what they hold. */
static int read_value(call *c, const char *type, PyObject *object, ab_word *row, int copy) {
    if (object == NONE) return !copy && c->demands & DEFINED && refuse(PyExc_TypeError, "an input is undefined");
    if (*type == 'I') return (row->i64 = PyLong_AsLongLong(object)) == -1 && PyErr_Occurred();
    if (*type == 'F') return (row->f64 = PyFloat_AsDouble(object)) == -1 && PyErr_Occurred();
    if (*type == 'B') return (row->b8 = PyObject_IsTrue(object)) > 1;
    if (*type != 'L') return read_tensor(c, type, object, row, copy);
    if (PyCapsule_IsValid(object, HELD))
        return row->p = ab_retain(PyCapsule_GetPointer(object, HELD)), c->cx->is_private = 0;
    PyObject *items = PySequence_Tuple(object);
    if (!items) return 1;
    int width = ab_type_words(++type), failed = !copy && keep(c, items);
    ssize length = PyTuple_Size(items);
    if (!failed && ab_list_new(c->cx, (ab_block **)&row->p, width, ab_type_owns(type), length))
        failed = out_of_memory(c);
    ab_block *list = row->p;
    for (PyObject *item; *type == 'F' && !failed && list->length < length; list->length++) {
        if ((item = PyTuple_GetItem(items, list->length)) == NONE) break;
        failed = (list->words[list->length].f64 = PyFloat_AsDouble(item)) == -1 && PyErr_Occurred();
    }
    while (!failed && list->length < length) {
        ab_word *item = memset(list->words + list->length * width, 0, width * sizeof *item);
        failed = read_value(c, type, PyTuple_GetItem(items, list->length++), item, copy);
    }
    Py_DecRef(items);
    return failed;
}

int read_row(call *c, const char *types, PyObject *tuple, ab_word *row, int copy) {
    for (ssize place = 0; *types; row += ab_type_words(types), types = ab_next_type(types)) {
        PyObject *object = PyTuple_GetItem(tuple, place++);
        if (!object || read_value(c, types, object, row, copy)) return 1;
    }
    return 0;
}

/* The input that is exactly this tensor, or null. */
static PyObject *same_input(call *c, const char *type, const ab_word *row) {
    const ab_word *input = c->input_row;
    const char *types = c->code->program->inputs;
    for (ssize place = 0; *types; place++, input += ab_type_words(types), types = ab_next_type(types))
        if (*types == *type && types[1] == type[1] && !memcmp(input, row, ab_type_words(type) * sizeof *row))
            return PyTuple_GetItem(c->inputs, place);
    return NULL;
}

static void release_block(ab_block *block) {
    ab_heap *heap = ab_own_heap();
    if (heap) ab_release(heap, block);
    ab_trim();
}

static void release_held(PyObject *held) {
    release_block(PyCapsule_GetPointer(held, PyCapsule_GetName(held)));
    Py_DecRef(PyCapsule_GetContext(held));
}

static void give_back(lent *loan) { release_block(loan->block), free(loan); }

/* A tensor of this class over the memory of a block, which it keeps alive. */
static PyObject *lend(PyObject *class, const char *type, const ab_word *row) {
    int rank = type[1] - '0';
    const exchange *table = exchange_of(class);
    lent *loan = table ? malloc(sizeof *loan + 2 * rank * sizeof(i64)) : NULL;
    if (!loan) return refuse(PyExc_RuntimeError, "a result could not be handed over"), NULL;
    i64 *sizes = loan->axes, *strides = sizes + rank, count = 1;
    *loan = (lent){.major = 1, .block = ab_retain(row->p), .give_back = give_back};
    loan->tensor = (ab_description){.data = row[1].p, .device = AB_DLPACK_CPU, .rank = rank, .kind = dlpack_kind(*type),
                                    .bits = 8 * ab_itemsize(*type), .lanes = 1, .sizes = sizes, .strides = strides};
    for (int axis = rank; axis--; count *= sizes[axis]) sizes[axis] = row[2 + axis].i64, strides[axis] = count;
    PyObject *made;
    return table->take(loan, &made) ? NULL : made;
}

/* The same for NumPy. */
static PyObject *adopted(call *c, const ab_word *row, int dtype, PyObject *sizes) {
    PyObject *owner = PyCapsule_New(row->p, "anabranch tensor", release_held), *array = NULL;
    PyObject *address = PyLong_FromVoidPtr(row[1].p), *place = PyLong_FromLongLong(dtype);
    if (owner) ab_retain(row->p);
    if (owner && address && place)
        array = PyObject_CallFunctionObjArgs(PyTuple_GetItem(c->arrays, ADOPT), owner, address, place, sizes, NULL);
    Py_DecRef(owner), Py_DecRef(address), Py_DecRef(place);
    return array;
}

/* One of at least `large` bytes is handed over, so the run must have no further use for it. */
static PyObject *make_tensor(call *c, const char *type, const ab_word *row, i64 large) {
    int rank = type[1] - '0', dtype = strchr(AB_DTYPES, *type) - (const char *)AB_DTYPES;
    i64 bytes = bytes_of(type, row);
    if (rank && !row[1].p) return another(NONE);
    PyObject *array = rank && !row->p && bytes > 4096 ? same_input(c, type, row) : NULL, *sizes;
    if (array) return another(array);
    int adopts = bytes >= large && row->p && ab_alone(row->p);
    PyObject *class = PyTuple_GetItem(c->arrays, TENSOR_CLASS);
    if (adopts && class != NONE) return lend(class, type, row);
    if (!(sizes = PyTuple_New(rank))) return NULL;
    for (int axis = 0; axis < rank; axis++) PyTuple_SetItem(sizes, axis, PyLong_FromLongLong(row[2 + axis].i64));
    array = adopts ? adopted(c, row, dtype, sizes)
                   : PyObject_CallObject(PyTuple_GetItem(c->arrays, MAKERS + 2 * dtype + (rank > 0)), sizes);
    Py_DecRef(sizes);
    void *data = NULL;
    if (!array || !bytes || adopts) return array;
    if (!inspect(array, type, &data, NULL, 0) && data)
        return copy_in_parallel(data, rank ? row[1].p : (const void *)row, bytes), array;
    if (!PyErr_Occurred()) refuse(PyExc_TypeError, "a new tensor has no data in memory");
    return Py_DecRef(array), NULL;
}

PyObject *make_value(call *c, const char *type, const ab_word *row, i64 large) {
    if (*type == 'I') return PyLong_FromLongLong(row->i64);
    if (*type == 'F') return PyFloat_FromDouble(row->f64);
    if (*type == 'B') return PyBool_FromLong(row->b8);
    if (*type != 'L') return make_tensor(c, type, row, large);
    const ab_block *list = row->p;
    PyObject *made = list ? PyList_New(list->length) : another(NONE);
    for (i64 place = 0; made && list && place < list->length; place++) {
        PyObject *item = make_value(c, type + 1, list->words + place * list->width, NEVER);
        if (!item) return Py_DecRef(made), NULL;
        PyList_SetItem(made, place, item);
    }
    return made;
}

/* A list that stays native. Its items may point into the inputs and the constants, so it keeps those alive. */
static PyObject *make_held(call *c, ab_block *list) {
    PyObject *held = keep(c, c->inputs) || keep(c, c->sites) ? NULL : PyCapsule_New(list, HELD, release_held);
    if (held) ab_retain(list), PyCapsule_SetContext(held, another(c->kept));
    return held;
}

PyObject *make_row(call *c, const char *types, const ab_word *row, i64 first_held, i64 large) {
    ssize count = 0;
    for (const char *type = types; *type; type = ab_next_type(type)) count++;
    PyObject *made = PyList_New(count);
    for (ssize place = 0; made && *types; place++, row += ab_type_words(types), types = ab_next_type(types)) {
        int is_held = place >= first_held;
        PyObject *item = is_held && *types == 'L' && row->p ? make_held(c, row->p)
                                                            : make_value(c, types, row, is_held ? LARGE_HELD : large);
        if (!item) return Py_DecRef(made), NULL;
        PyList_SetItem(made, place, item);
    }
    return made;
}
