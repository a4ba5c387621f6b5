/* Writes 8-bit pixels as float32: (value - offset) * scale, by channel. normalize.py documents it,
 * and holds its fallback. No compiler can fuse those two operations, so all give the same bits. */

#include <stdint.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define NORMALIZE_STREAMS 1
#endif

/* Values are made in runs of this many, which every count of channels up to 4 divides. */
enum { NORMALIZE_RUN = 192, NORMALIZE_CHANNELS = 4 };
/* A result of this many values is written past the caches, which keep what decoding needs. */
enum { NORMALIZE_LARGE = 1 << 15 };

typedef struct {
    const uint8_t *from;
    float *out;
    size_t images, pixels, channels;
    int planes; /* whether the channels of the result come first */
    float offsets[NORMALIZE_RUN + NORMALIZE_CHANNELS], scales[NORMALIZE_RUN + NORMALIZE_CHANNELS];
} Normalizing;

/* Make `count` values from every `stride`th byte. With a stride of 1 they are of all channels in
 * turn, starting with `channel`. With any other they are all of that channel. */
static ALWAYS_INLINE void normalize_run(const Normalizing *job, const uint8_t *__restrict from,
                                        size_t stride, size_t channel, float *__restrict out,
                                        size_t count) {
    const float *__restrict offsets = job->offsets + channel, *__restrict scales = job->scales + channel;
    for (size_t at = 0; at < count; at++) {
        size_t own = stride == 1 ? at : 0;
        out[at] = ((float)from[at * stride] - offsets[own]) * scales[own];
    }
}

static ALWAYS_INLINE void normalize_values(const Normalizing *job, const uint8_t *from, size_t stride,
                                           size_t channel, float *out, size_t count) {
    /* The first run ends where a line of the cache does. */
    size_t at = -(uintptr_t)out % 64 / sizeof(float);
    normalize_run(job, from, stride, channel, out, at = at < count ? at : count);
    if (stride == 1) channel = at % job->channels;
    for (; at + NORMALIZE_RUN <= count; at += NORMALIZE_RUN) {
#ifdef NORMALIZE_STREAMS
        if (count >= NORMALIZE_LARGE) {
            float run[NORMALIZE_RUN];
            normalize_run(job, from + at * stride, stride, channel, run, NORMALIZE_RUN);
            for (size_t one = 0; one < NORMALIZE_RUN; one += 4)
                _mm_stream_ps(out + at + one, _mm_loadu_ps(run + one));
            continue;
        }
#endif
        normalize_run(job, from + at * stride, stride, channel, out + at, NORMALIZE_RUN);
    }
    normalize_run(job, from + at * stride, stride, channel, out + at, count - at);
}

static ALWAYS_INLINE void normalize_all(const Normalizing *job) {
    size_t pixels = job->pixels, channels = job->channels, each = pixels * channels;
    int planes = job->planes && channels > 1;
    if (!planes) normalize_values(job, job->from, 1, 0, job->out, job->images * each);
    for (size_t plane = 0; planes && plane < job->images * channels; plane++) {
        size_t channel = plane % channels;
        const uint8_t *from = job->from + plane / channels * each + channel;
        if (channels == 3) normalize_values(job, from, 3, channel, job->out + plane * pixels, pixels);
        else normalize_values(job, from, channels, channel, job->out + plane * pixels, pixels);
    }
#ifdef NORMALIZE_STREAMS
    _mm_sfence();
#endif
}

static void normalize_plain(const Normalizing *job) { normalize_all(job); }

#if defined(__x86_64__) && defined(__GNUC__)
__attribute__((target("avx2"))) static void normalize_avx2(const Normalizing *job) { normalize_all(job); }
#define NORMALIZE_BEST (__builtin_cpu_supports("avx2") ? normalize_avx2 : normalize_plain)
#else
#define NORMALIZE_BEST normalize_plain
#endif

static PyObject *normalize(PyObject *module, PyObject *arguments) {
    Py_buffer from, offsets, scales, out;
    Py_ssize_t pixels, channels;
    int planes;
    if (!PyArg_ParseTuple(arguments, "y*nny*y*pw*", &from, &pixels, &channels, &offsets, &scales,
                          &planes, &out))
        return NULL;
    Py_ssize_t numbers = offsets.len / (Py_ssize_t)sizeof(float);
    int fits = pixels > 0 && channels > 0 && channels <= NORMALIZE_CHANNELS &&
               (numbers == 1 || numbers == channels) && scales.len == offsets.len &&
               from.len % channels == 0 && from.len / channels % pixels == 0 &&
               out.len / (Py_ssize_t)sizeof(float) == from.len && (uintptr_t)out.buf % sizeof(float) == 0;
    if (fits) {
        Normalizing job = {from.buf, out.buf, from.len / channels / pixels, pixels, channels, planes};
        for (Py_ssize_t at = 0; at < NORMALIZE_RUN + NORMALIZE_CHANNELS; at++) {
            job.offsets[at] = ((const float *)offsets.buf)[at % numbers];
            job.scales[at] = ((const float *)scales.buf)[at % numbers];
        }
        Py_BEGIN_ALLOW_THREADS
        NORMALIZE_BEST(&job);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&from);
    PyBuffer_Release(&offsets);
    PyBuffer_Release(&scales);
    PyBuffer_Release(&out);
    return outcome(fits);
}
