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

/* Fills merge x merge cells from `to` on, and returns the one after them. */
static inline char *
normalise_square(const Py_buffer *picture, Py_ssize_t top, Py_ssize_t left, const Target *target, char *to)
{
    Axes from_steps = {.channel = picture->strides[0], .y = picture->strides[1], .x = picture->strides[2]};
    Axes to_steps = axes_from(target->cells.strides + 1, sizeof(float));
    Axes cell = axes_from(target->cells.shape + 1, 1);
    for (Py_ssize_t y = top; y < top + target->merge * cell.y; y += cell.y) {
        for (Py_ssize_t x = left; x < left + target->merge * cell.x; x += cell.x) {
            const uint8_t *from = (uint8_t *)picture->buf + y * from_steps.y + x * from_steps.x;
            if (!stream_cell(from, from_steps, (float *)to, to_steps, cell, target->factors.buf))
                normalise_cell(from, from_steps, (float *)to, to_steps, cell, target->factors.buf);
            to += target->cells.strides[0];
        }
    }
    return to;
}

/* The same for all of a picture's squares. */
static char *
normalise_picture(const Py_buffer *picture, const Target *target, char *to)
{
    Axes cell = axes_from(target->cells.shape + 1, 1);
    for (Py_ssize_t top = 0; top < picture->shape[1]; top += target->merge * cell.y) {
        for (Py_ssize_t left = 0; left < picture->shape[2]; left += target->merge * cell.x)
            to = normalise_square(picture, top, left, target, to);
    }
    return to;
}

/* What is wrong with the arguments, or NULL. */
static const char *
fault_of(const Py_buffer *pictures, Py_ssize_t count, const Target *target)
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
    for (const Py_buffer *picture = pictures; picture < pictures + count; picture++) {
        if (strcmp(picture->format, "B") != 0 || picture->ndim != 3 || picture->shape[0] != CHANNELS)
            return "a picture must be uint8, of (3 channels, height, width)";
        Py_ssize_t height = picture->shape[1], width = picture->shape[2];
        if (height % (target->merge * cell.y) != 0 || width % (target->merge * cell.x) != 0)
            return "a picture's edges must be multiples of merge times a cell's";
        cells_filled += (height / cell.y) * (width / cell.x);
    }
    return cells_filled == cells->shape[0] ? NULL : "the pictures must fill the cells exactly";
}

/* Sets an exception if it fails. */
static void
normalise_pictures(PyObject *arrays, const Target *target)
{
    Py_ssize_t count = PyList_GET_SIZE(arrays), opened = 0;
    Py_buffer *pictures = PyMem_New(Py_buffer, count);
    if (pictures == NULL) {
        PyErr_NoMemory();
        return;
    }
    for (; opened < count; opened++) {
        PyObject *array = PyList_GetItem(arrays, opened);
        if (array == NULL || PyObject_GetBuffer(array, &pictures[opened], PyBUF_RECORDS_RO) != 0)
            goto release;
    }
    const char *fault = fault_of(pictures, count, target);
    if (fault != NULL) {
        PyErr_SetString(PyExc_ValueError, fault);
        goto release;
    }

    Py_BEGIN_ALLOW_THREADS
    char *to = target->cells.buf;
    for (Py_ssize_t number = 0; number < count; number++)
        to = normalise_picture(&pictures[number], target, to);
    end_streaming();
    Py_END_ALLOW_THREADS

release:
    while (opened > 0)
        PyBuffer_Release(&pictures[--opened]);
    PyMem_Free(pictures);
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
        normalise_pictures(pictures, &target);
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
