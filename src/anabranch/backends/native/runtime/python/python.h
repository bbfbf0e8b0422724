/* What the runtime uses of Python's stable ABI and of DLPack 1, so that no headers of theirs need be installed. */
#ifndef AB_PYTHON_H
#define AB_PYTHON_H

#include "core.h"

typedef struct PyObject PyObject;
typedef ptrdiff_t ssize;
typedef struct {
    void *buf;
    PyObject *obj;
    ssize len, itemsize;
    int readonly, ndim;
    char *format;
    ssize *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;
typedef struct {
    const char *name;
    PyObject *(*function)(PyObject *, PyObject *const *, ssize);
    int flags;
    const char *doc;
} PyMethodDef;
enum { METH_FASTCALL = 0x80, PyBUF_ND = 8, Py_EQ = 2 };

/* Weak, so that the library also links and loads where there is no Python. */
#define API __attribute__((weak)) extern
API PyObject _Py_NoneStruct, *PyExc_IndexError, *PyExc_ZeroDivisionError, *PyExc_OverflowError, *PyExc_ValueError,
    *PyExc_TypeError, *PyExc_RuntimeError, *PyExc_Exception, *PyExc_RecursionError;
API void Py_IncRef(PyObject *), Py_DecRef(PyObject *), PyErr_Clear(void), PyErr_SetString(PyObject *, const char *),
    PyErr_SetObject(PyObject *, PyObject *), PyErr_Fetch(PyObject **, PyObject **, PyObject **),
    PyErr_Restore(PyObject *, PyObject *, PyObject *), PyBuffer_Release(Py_buffer *), PyEval_RestoreThread(void *),
    *PyEval_SaveThread(void), *PyLong_AsVoidPtr(PyObject *), *PyCapsule_GetPointer(PyObject *, const char *),
    *PyCapsule_GetContext(PyObject *);
API PyObject *PyErr_Occurred(void), *PyLong_FromLongLong(long long), *PyFloat_FromDouble(double),
    *PyBool_FromLong(long), *PyList_New(ssize), *PyTuple_New(ssize), *PyTuple_GetItem(PyObject *, ssize),
    *PySequence_Tuple(PyObject *), *PyObject_GetAttr(PyObject *, PyObject *),
    *PyObject_CallFunctionObjArgs(PyObject *, ...), *PyDict_New(void),
    *PyObject_CallMethodObjArgs(PyObject *, PyObject *, ...), *PyUnicode_InternFromString(const char *),
    *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *),
    *PyCapsule_New(void *, const char *, void (*)(PyObject *));
API int PyList_SetItem(PyObject *, ssize, PyObject *), PyTuple_SetItem(PyObject *, ssize, PyObject *),
    PyList_Append(PyObject *, PyObject *), PyDict_SetItem(PyObject *, PyObject *, PyObject *),
    PyObject_IsTrue(PyObject *), PyObject_CheckBuffer(PyObject *), PyObject_GetBuffer(PyObject *, Py_buffer *, int),
    PyErr_CheckSignals(void), PyErr_GivenExceptionMatches(PyObject *, PyObject *), Py_GetRecursionLimit(void),
    PyCapsule_IsValid(PyObject *, const char *), PyCapsule_SetContext(PyObject *, void *);
API PyObject *PyLong_FromVoidPtr(void *), *PyObject_Type(PyObject *), *PyObject_GetItem(PyObject *, PyObject *),
    *PyObject_GetAttrString(PyObject *, const char *), *PyObject_GenericGetDict(PyObject *, void *),
    *PyDict_GetItemWithError(PyObject *, PyObject *), *PyObject_CallObject(PyObject *, PyObject *),
    *PyList_GetItem(PyObject *, ssize), *PySequence_GetItem(PyObject *, ssize);
API int PyObject_RichCompareBool(PyObject *, PyObject *, int), PySequence_Contains(PyObject *, PyObject *),
    PyErr_ExceptionMatches(PyObject *);
API const char *PyCapsule_GetName(PyObject *);
API ssize PyTuple_Size(PyObject *), PyList_Size(PyObject *);
API long long PyLong_AsLongLong(PyObject *);
API double PyFloat_AsDouble(PyObject *);
#define NONE (&_Py_NoneStruct)

static inline PyObject *another(PyObject *object) { return Py_IncRef(object), object; }

/* DLPack's `DLTensor`. The sizes and strides are the tensor's own, so they are good until Python code runs. */
enum { AB_DLPACK_CPU = 1 };
typedef struct {
    char *data;
    i32 device, device_number, rank;
    u8 kind, bits;
    uint16_t lanes;
    const i64 *sizes, *strides;
    uint64_t offset;
} ab_description;

/* Gives 1, with an exception set, if the object is no dense tensor. */
int ab_describe(PyObject *tensor, ab_description *description);

#endif
