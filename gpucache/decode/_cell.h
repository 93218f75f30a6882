/* Normalises one cell, whatever its strides, on any processor. */

#pragma once

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { CHANNELS = 3 };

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

static inline bool
frames_are_dense(Axes steps, Axes shape)
{
    return steps.x == 1 && steps.y == shape.x;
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
    for (int channel = 0; channel < CHANNELS; channel++, from += from_steps.channel, to += to_steps.channel) {
        Factors factors = by_channel[channel];
        for (Py_ssize_t frame = 0; frame < shape.frame; frame++) {
            float *to_frame = to + frame * to_steps.frame;
            if (frame > 0 && frames_are_dense(to_steps, shape)) {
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
