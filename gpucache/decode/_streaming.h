/* Normalises the usual cells on x86, with stores that go past the caches.

   A batch does not fit in those. An ordinary store first reads the line that it overwrites, which
   doubles the traffic, and evicts what the other threads are using. */

#pragma once

#include "_cell.h"

#ifdef __SSE2__
#include <emmintrin.h>

/* Each caller gets a copy of its own, in which the step between levels and the store are constants. */
#define INLINED static inline __attribute__((always_inline))

enum { LANES = 4, LARGEST_PATCH = 32 * 32 };

typedef enum { ORDINARY, STREAMING } Store;

static inline __m128
values_of(__m128i levels, Factors factors)
{
    __m128 scaled = _mm_mul_ps(_mm_cvtepi32_ps(levels), _mm_set1_ps(factors.scale));
    return _mm_add_ps(scaled, _mm_set1_ps(factors.shift));
}

/* Four levels that lie `step` bytes apart, which is 1 or 4. It reads up to where a fifth would be. */
static inline __m128i
levels_at(const uint8_t *from, Py_ssize_t step)
{
    if (step == 4)
        return _mm_and_si128(_mm_loadu_si128((const __m128i *)from), _mm_set1_epi32(0xFF));
    int32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    __m128i zero = _mm_setzero_si128();
    return _mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128(bytes), zero), zero);
}

/* The same at the end of a line, where the array may end too. It reads what lies before instead. */
static inline __m128i
last_levels_at(const uint8_t *from, Py_ssize_t step)
{
    if (step == 4)
        return _mm_srli_epi32(_mm_loadu_si128((const __m128i *)(from - 3)), 24);
    return levels_at(from, step);
}

INLINED void
store(Store kind, float *to, __m128 values)
{
    if (kind == STREAMING)
        _mm_stream_ps(to, values);
    else
        _mm_storeu_ps(to, values);
}

/* Unless the width is of whole vectors, a line's last two overlap. */
INLINED void
store_frame(Store kind, const uint8_t *from, Axes from_steps, float *to, Axes shape, Factors factors)
{
    Py_ssize_t step = from_steps.x, last = shape.x - LANES;
    for (Py_ssize_t y = 0; y < shape.y; y++) {
        const uint8_t *levels = from + y * from_steps.y;
        float *line = to + y * shape.x;
        for (Py_ssize_t x = 0; x < last; x += LANES)
            store(kind, line + x, values_of(levels_at(levels + x * step, step), factors));
        store(kind, line + last, values_of(last_levels_at(levels + last * step, step), factors));
    }
}

/* For lines of whole vectors. */
INLINED void
stream_lines(const uint8_t *from, Axes from_steps, float *to, Axes to_steps, Axes shape, Factors factors)
{
    for (Py_ssize_t frame = 0; frame < shape.frame; frame++)
        store_frame(STREAMING, from, from_steps, to + frame * to_steps.frame, shape, factors);
}

/* For other lines, such as Qwen2-VL's of 14. Streaming stores must be aligned, so these need a buffer. */
INLINED void
stream_patch(const uint8_t *from, Axes from_steps, float *to, Axes to_steps, Axes shape, Factors factors)
{
    float patch[LARGEST_PATCH];
    store_frame(ORDINARY, from, from_steps, patch, shape, factors);
    for (Py_ssize_t frame = 0; frame < shape.frame; frame++) {
        for (Py_ssize_t place = 0; place < shape.y * shape.x; place += LANES)
            _mm_stream_ps(to + frame * to_steps.frame + place, _mm_loadu_ps(patch + place));
    }
}

INLINED void
stream_channels(const uint8_t *from, Axes from_steps, float *to, Axes to_steps, Axes shape,
                const Factors *by_channel)
{
    for (int channel = 0; channel < CHANNELS; channel++, from += from_steps.channel, to += to_steps.channel) {
        if (shape.x % LANES == 0)
            stream_lines(from, from_steps, to, to_steps, shape, by_channel[channel]);
        else
            stream_patch(from, from_steps, to, to_steps, shape, by_channel[channel]);
    }
}

static inline bool
can_stream(Axes from_steps, const float *to, Axes to_steps, Axes shape)
{
    Py_ssize_t area = shape.y * shape.x;
    bool reads_vectors = (from_steps.x == 1 || from_steps.x == 4) && shape.x > LANES;
    bool frames_are_aligned = (uintptr_t)to % sizeof(__m128) == 0 && to_steps.channel % LANES == 0
                              && to_steps.frame % LANES == 0;
    bool writes_vectors = shape.x % LANES == 0 || (area % LANES == 0 && area <= LARGEST_PATCH);
    return reads_vectors && frames_are_dense(to_steps, shape) && frames_are_aligned && writes_vectors;
}

/* As `normalise_cell`, or false if the cell does not suit. `end_streaming` must follow the last one. */
static inline bool
stream_cell(const uint8_t *from, Axes from_steps, float *to, Axes to_steps, Axes shape,
            const Factors *by_channel)
{
    if (!can_stream(from_steps, to, to_steps, shape))
        return false;
    if (from_steps.x == 1) {
        Axes of_planes = {.channel = from_steps.channel, .y = from_steps.y, .x = 1};
        stream_channels(from, of_planes, to, to_steps, shape, by_channel);
    }
    else {
        Axes of_pixels = {.channel = from_steps.channel, .y = from_steps.y, .x = 4};
        stream_channels(from, of_pixels, to, to_steps, shape, by_channel);
    }
    return true;
}

/* Until then, another thread may not see the stores. */
#define end_streaming() _mm_sfence()

#else
#define stream_cell(...) false
#define end_streaming()
#endif
