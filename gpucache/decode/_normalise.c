/* level * scale + shift, from uint8 to float32, in one pass and without the GIL. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { CHANNELS = 3, AXES_OF_A_CELL = 4 };

typedef struct {
    float scale, shift;
} Factors;

/* A cell's shape or its strides. Passed by value, so that the compiler knows that no store changes them. */
typedef struct {
    Py_ssize_t channel, frame, y, x;
} Axes;

static Axes
axes_from(const Py_ssize_t *values, Py_ssize_t unit)
{
    return (Axes){values[0] / unit, values[1] / unit, values[2] / unit, values[3] / unit};
}

/* The first two loops are the last one again, in forms that a compiler turns into vector code. */
static inline void
normalise_line(const uint8_t *restrict from, Py_ssize_t from_step, float *restrict to, Py_ssize_t to_step,
               Py_ssize_t width, Factors factors)
{
    Py_ssize_t x = 0;
    if (to_step == 1 && from_step == 1) {
        for (; x < width; x++)
            to[x] = from[x] * factors.scale + factors.shift;
    }
    else if (to_step == 1 && from_step == 4 && PY_LITTLE_ENDIAN) {
        for (; x < width - 1; x++) { /* four bytes from the last level on may pass the array's end */
            int32_t bytes;
            memcpy(&bytes, from + 4 * x, 4);
            to[x] = (bytes & 0xFF) * factors.scale + factors.shift;
        }
    }
    for (; x < width; x++)
        to[x * to_step] = from[x * from_step] * factors.scale + factors.shift;
}

static inline void
normalise_cell(const uint8_t *from, Axes from_steps, float *to, Axes to_steps, Axes shape,
               const Factors *by_channel)
{
    int frames_are_dense = to_steps.x == 1 && to_steps.y == shape.x;
    for (int channel = 0; channel < CHANNELS; channel++, from += from_steps.channel, to += to_steps.channel) {
        Factors factors = by_channel[channel];
        for (Py_ssize_t frame = 0; frame < shape.frame; frame++) {
            float *to_frame = to + frame * to_steps.frame;
            if (frame > 0 && frames_are_dense) {
                memmove(to_frame, to, shape.y * shape.x * sizeof(float));
                continue;
            }
            for (Py_ssize_t y = 0; y < shape.y; y++) {
                normalise_line(from + y * from_steps.y, from_steps.x, to_frame + y * to_steps.y, to_steps.x,
                               shape.x, factors);
            }
        }
    }
}

/* Goes through the axes from `axis` on, until only a cell's are left. */
static void
normalise_cells(const Py_buffer *levels, const Factors *by_channel, const Py_buffer *out,
                int axis, const uint8_t *from, char *to)
{
    if (out->ndim - axis == AXES_OF_A_CELL) {
        normalise_cell(from, axes_from(levels->strides + axis, 1),
                       (float *)to, axes_from(out->strides + axis, sizeof(float)),
                       axes_from(out->shape + axis, 1), by_channel);
        return;
    }
    for (Py_ssize_t place = 0; place < out->shape[axis]; place++) {
        normalise_cells(levels, by_channel, out, axis + 1, from, to);
        from += levels->strides[axis];
        to += out->strides[axis];
    }
}

/* What is wrong with the arguments, or NULL. */
static const char *
fault_of(const Py_buffer *levels, const Py_buffer *factors, const Py_buffer *out)
{
    /* NumPy gives an array that is not aligned another format. */
    if (strcmp(levels->format, "B") != 0 || strcmp(out->format, "f") != 0)
        return "levels must be uint8, and out float32";
    if (strcmp(factors->format, "f") != 0 || factors->len != CHANNELS * sizeof(Factors))
        return "factors must be a float32 scale and shift for each channel";
    int channel_axis = out->ndim - AXES_OF_A_CELL, frame_axis = channel_axis + 1;
    if (channel_axis < 0 || levels->ndim != out->ndim || out->shape[channel_axis] != CHANNELS)
        return "levels and out must both end in (3 channels, frame, y, x)";
    for (int axis = 0; axis < out->ndim; axis++) {
        if (levels->shape[axis] != (axis == frame_axis ? 1 : out->shape[axis]))
            return "levels must have the shape of out, but for a single frame";
    }
    return NULL;
}

static PyObject *
normalise(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *levels_array, *factors_array, *out_array;
    if (!PyArg_ParseTuple(arguments, "OOO", &levels_array, &factors_array, &out_array))
        return NULL;

    Py_buffer levels = {0}, factors = {0}, out = {0};
    if (PyObject_GetBuffer(levels_array, &levels, PyBUF_RECORDS_RO) == 0
        && PyObject_GetBuffer(factors_array, &factors, PyBUF_CONTIG_RO | PyBUF_FORMAT) == 0
        && PyObject_GetBuffer(out_array, &out, PyBUF_RECORDS) == 0) {
        const char *fault = fault_of(&levels, &factors, &out);
        if (fault != NULL)
            PyErr_SetString(PyExc_ValueError, fault);
        else {
            Py_BEGIN_ALLOW_THREADS
            normalise_cells(&levels, factors.buf, &out, 0, levels.buf, out.buf);
            Py_END_ALLOW_THREADS
        }
    }
    PyBuffer_Release(&levels);
    PyBuffer_Release(&factors);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"normalise", normalise, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_normalise", .m_methods = methods};

PyMODINIT_FUNC
PyInit__normalise(void)
{
    return PyModuleDef_Init(&definition);
}
