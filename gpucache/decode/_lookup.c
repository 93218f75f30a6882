/* Replaces each uint8 level by its entry in a table, in one pass and without the GIL.
 *
 * It knows nothing of normalising or of floats: it only moves entries of two or four bytes.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

enum { CHANNELS = 3, LEVELS = 256, AXES_OF_A_CELL = 4 };
enum { AT_ONCE = 4, MOST_ENTRY_BYTES = 4 };

/* A cell's shape or its strides. Passed by value, so that the compiler knows that no store changes them. */
typedef struct {
    Py_ssize_t channel, frame, y, x;
} Axes;

static Axes
axes_from(const Py_ssize_t *values)
{
    return (Axes){values[0], values[1], values[2], values[3]};
}

/* With a constant `size`, each memcpy is a plain move. Entries that lie side by side are stored together. */
static inline void
look_up_line(const unsigned char *from, Py_ssize_t from_step, char *to, Py_ssize_t to_step,
             Py_ssize_t width, const char *table, Py_ssize_t size)
{
    Py_ssize_t x = 0;
    for (; to_step == size && x + AT_ONCE <= width; x += AT_ONCE) {
        char entries[AT_ONCE * MOST_ENTRY_BYTES];
        for (int next = 0; next < AT_ONCE; next++)
            memcpy(entries + next * size, table + from[(x + next) * from_step] * size, size);
        memcpy(to + x * size, entries, AT_ONCE * size);
    }
    for (; x < width; x++)
        memcpy(to + x * to_step, table + from[x * from_step] * size, size);
}

static inline void
look_up_cell(const unsigned char *from, Axes from_steps, char *to, Axes to_steps,
             Axes shape, const char *tables, Py_ssize_t size)
{
    int frames_are_dense = to_steps.x == size && to_steps.y == shape.x * size;
    for (int channel = 0; channel < CHANNELS; channel++, from += from_steps.channel, to += to_steps.channel) {
        const char *table = tables + channel * LEVELS * size;
        for (Py_ssize_t frame = 0; frame < shape.frame; frame++) {
            char *to_frame = to + frame * to_steps.frame;
            if (frame > 0 && frames_are_dense) {
                memmove(to_frame, to, shape.y * shape.x * size);
                continue;
            }
            for (Py_ssize_t y = 0; y < shape.y; y++) {
                look_up_line(from + y * from_steps.y, from_steps.x, to_frame + y * to_steps.y, to_steps.x,
                             shape.x, table, size);
            }
        }
    }
}

/* Goes through the axes from `axis` on, until only a cell's are left. */
static void
look_up_cells(const Py_buffer *levels, const Py_buffer *tables, const Py_buffer *out,
              int axis, const unsigned char *from, char *to)
{
    if (out->ndim - axis > AXES_OF_A_CELL) {
        for (Py_ssize_t place = 0; place < out->shape[axis]; place++) {
            look_up_cells(levels, tables, out, axis + 1, from, to);
            from += levels->strides[axis];
            to += out->strides[axis];
        }
        return;
    }
    Axes from_steps = axes_from(levels->strides + axis), to_steps = axes_from(out->strides + axis);
    Axes shape = axes_from(out->shape + axis);
    if (out->itemsize == 4)
        look_up_cell(from, from_steps, to, to_steps, shape, tables->buf, 4);
    else
        look_up_cell(from, from_steps, to, to_steps, shape, tables->buf, 2);
}

/* What is wrong with the arguments, or NULL. */
static const char *
fault_of(const Py_buffer *levels, const Py_buffer *tables, const Py_buffer *out)
{
    if (levels->itemsize != 1 || (out->itemsize != 2 && out->itemsize != 4))
        return "levels must have one byte each, and entries two or four";
    if (tables->itemsize != out->itemsize || tables->len != CHANNELS * LEVELS * out->itemsize)
        return "the tables must have an entry like those of out for each channel and level";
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
look_up(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *levels_array, *tables_array, *out_array;
    if (!PyArg_ParseTuple(arguments, "OOO", &levels_array, &tables_array, &out_array))
        return NULL;

    Py_buffer levels = {0}, tables = {0}, out = {0};
    if (PyObject_GetBuffer(levels_array, &levels, PyBUF_STRIDED_RO) == 0
        && PyObject_GetBuffer(tables_array, &tables, PyBUF_CONTIG_RO) == 0
        && PyObject_GetBuffer(out_array, &out, PyBUF_STRIDED) == 0) {
        const char *fault = fault_of(&levels, &tables, &out);
        if (fault != NULL)
            PyErr_SetString(PyExc_ValueError, fault);
        else {
            Py_BEGIN_ALLOW_THREADS
            look_up_cells(&levels, &tables, &out, 0, levels.buf, out.buf);
            Py_END_ALLOW_THREADS
        }
    }
    PyBuffer_Release(&levels);
    PyBuffer_Release(&tables);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"look_up", look_up, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_lookup", .m_methods = methods};

PyMODINIT_FUNC
PyInit__lookup(void)
{
    return PyModuleDef_Init(&definition);
}
