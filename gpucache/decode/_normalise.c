/* level * scale + shift, from uint8 to float32, in one pass and without the GIL. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#include "_cell.h"
#include "_streaming.h"

/* Where the pictures go, and how. */
typedef struct {
    Py_buffer cells;
    Py_buffer factors;
    int merge;
} Target;

/* The pictures in an array of ([picture,] channel, y, x). */
typedef struct {
    const uint8_t *first;
    Py_ssize_t count, bytes_apart;
    Axes shape, steps;
} Pictures;

static Pictures
pictures_in(const Py_buffer *array)
{
    bool is_one = array->ndim == 3;
    const Py_ssize_t *shape = array->shape + array->ndim - 3, *strides = array->strides + array->ndim - 3;
    return (Pictures){
        .first = array->buf,
        .count = is_one ? 1 : array->shape[0],
        .bytes_apart = is_one ? 0 : array->strides[0],
        .shape = {.channel = shape[0], .y = shape[1], .x = shape[2]},
        .steps = {.channel = strides[0], .y = strides[1], .x = strides[2]},
    };
}

/* Fills merge x merge cells from `to` on, and returns the one after them. */
static inline char *
normalise_square(const uint8_t *corner, Axes from_steps, const Target *target, char *to)
{
    Axes to_steps = axes_from(target->cells.strides + 1, sizeof(float));
    Axes cell = axes_from(target->cells.shape + 1, 1);
    for (Py_ssize_t y = 0; y < target->merge * cell.y; y += cell.y) {
        for (Py_ssize_t x = 0; x < target->merge * cell.x; x += cell.x) {
            const uint8_t *from = corner + y * from_steps.y + x * from_steps.x;
            if (!stream_cell(from, from_steps, (float *)to, to_steps, cell, target->factors.buf))
                normalise_cell(from, from_steps, (float *)to, to_steps, cell, target->factors.buf);
            to += target->cells.strides[0];
        }
    }
    return to;
}

/* The same for all the squares of all the pictures. */
static char *
normalise_pictures(Pictures pictures, const Target *target, char *to)
{
    Axes cell = axes_from(target->cells.shape + 1, 1), steps = pictures.steps;
    for (Py_ssize_t number = 0; number < pictures.count; number++) {
        const uint8_t *picture = pictures.first + number * pictures.bytes_apart;
        for (Py_ssize_t top = 0; top < pictures.shape.y; top += target->merge * cell.y) {
            for (Py_ssize_t left = 0; left < pictures.shape.x; left += target->merge * cell.x)
                to = normalise_square(picture + top * steps.y + left * steps.x, steps, target, to);
        }
    }
    return to;
}

/* What is wrong with the arguments, or NULL. */
static const char *
fault_of(const Py_buffer *arrays, Py_ssize_t count, const Target *target)
{
    const Py_buffer *cells = &target->cells, *factors = &target->factors;
    if (strcmp(factors->format, "f") != 0 || factors->len != CHANNELS * sizeof(Factors))
        return "factors must be a float32 scale and shift for each channel";
    /* NumPy gives an array that is not aligned another format. */
    if (strcmp(cells->format, "f") != 0 || cells->ndim != 5 || cells->shape[1] != CHANNELS)
        return "cells must be float32, of (cell, 3 channels, frame, y, x)";
    Axes cell = axes_from(cells->shape + 1, 1);
    if (target->merge < 1 || cell.y < 1 || cell.x < 1)
        return "merge and a cell's edges must be positive";

    Py_ssize_t cells_filled = 0;
    for (const Py_buffer *array = arrays; array < arrays + count; array++) {
        if (strcmp(array->format, "B") != 0 || (array->ndim != 3 && array->ndim != 4))
            return "pictures must be uint8, of ([picture,] channel, y, x)";
        Pictures pictures = pictures_in(array);
        Axes shape = pictures.shape;
        if (shape.channel != CHANNELS)
            return "a picture must have 3 channels";
        if (shape.y % (target->merge * cell.y) != 0 || shape.x % (target->merge * cell.x) != 0)
            return "a picture's edges must be multiples of merge times a cell's";
        cells_filled += pictures.count * (shape.y / cell.y) * (shape.x / cell.x);
    }
    return cells_filled == cells->shape[0] ? NULL : "the pictures must fill the cells exactly";
}

/* Sets an exception if it fails. */
static void
normalise_list(PyObject *list, const Target *target)
{
    Py_ssize_t count = PyList_GET_SIZE(list), opened = 0;
    Py_buffer *arrays = PyMem_New(Py_buffer, count);
    if (arrays == NULL) {
        PyErr_NoMemory();
        return;
    }
    for (; opened < count; opened++) {
        PyObject *array = PyList_GetItem(list, opened);
        if (array == NULL || PyObject_GetBuffer(array, &arrays[opened], PyBUF_RECORDS_RO) != 0)
            goto release;
    }
    const char *fault = fault_of(arrays, count, target);
    if (fault != NULL) {
        PyErr_SetString(PyExc_ValueError, fault);
        goto release;
    }

    Py_BEGIN_ALLOW_THREADS
    char *to = target->cells.buf;
    for (Py_ssize_t number = 0; number < count; number++)
        to = normalise_pictures(pictures_in(&arrays[number]), target, to);
    end_streaming();
    Py_END_ALLOW_THREADS

release:
    while (opened > 0)
        PyBuffer_Release(&arrays[--opened]);
    PyMem_Free(arrays);
}

static PyObject *
normalise(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *pictures, *factors, *cells;
    Target target = {0};
    if (!PyArg_ParseTuple(arguments, "O!iOO", &PyList_Type, &pictures, &target.merge, &factors, &cells))
        return NULL;

    if (PyObject_GetBuffer(factors, &target.factors, PyBUF_CONTIG_RO | PyBUF_FORMAT) == 0
        && PyObject_GetBuffer(cells, &target.cells, PyBUF_RECORDS) == 0)
        normalise_list(pictures, &target);
    PyBuffer_Release(&target.factors);
    PyBuffer_Release(&target.cells);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"normalise", normalise, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_normalise", .m_methods = methods};

PyMODINIT_FUNC
PyInit__normalise(void)
{
    return PyModuleDef_Init(&definition);
}
