/* Scales a box of 8-bit pixels with Pillow's bilinear filter, and may mirror it. views.py
 * documents it, and holds its fallback.
 *
 * Each row of the result is made at once: source rows are blended into a line, and then the line's
 * pixels. The arithmetic is in integers, so the results are the same with AVX2 and without. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define RESIZE_AVX2 __attribute__((target("avx2")))
#endif

enum { RESIZE_BITS = 14, RESIZE_HALF = 1 << (RESIZE_BITS - 1), RESIZE_SLACK = 64 };

/* For each new pixel along one axis: its first source pixel, and the weights from there on. */
typedef struct {
    size_t taps;        /* how many weights each has: a multiple of 4, filled up with zeros */
    size_t first, stop; /* the source pixels that any has */
    size_t *starts, *counts;
    int16_t *weights;
} ResizeAxis;

static double resize_tent(size_t pixel, double centre, double reach) {
    double away = ((double)pixel + 0.5 - centre) / reach;
    away = away < 0 ? -away : away;
    return away < 1 ? 1 - away : 0;
}

static int resize_axis(ResizeAxis *axis, size_t pixels, double start, double length, size_t size,
                       int mirrors) {
    double scale = length / (double)size, reach = scale > 1 ? scale : 1;
    axis->taps = (size_t)(2 * reach) / 4 * 4 + 4;
    axis->first = pixels, axis->stop = 0;
    if (!(axis->starts = calloc(size, 2 * sizeof(size_t) + axis->taps * sizeof(int16_t)))) return 0;
    axis->counts = axis->starts + size, axis->weights = (int16_t *)(axis->counts + size);
    for (size_t at = 0; at < size; at++) {
        double centre = start + ((double)at + 0.5) * scale, total = 0, sum = 0;
        size_t first = centre > reach ? (size_t)(centre - reach + 0.5) : 0;
        size_t stop = (size_t)(centre + reach + 0.5), place = mirrors ? size - 1 - at : at;
        first = first < pixels ? first : pixels - 1;
        stop = stop > pixels ? pixels : stop > first ? stop : first + 1;
        stop = stop - first > axis->taps ? first + axis->taps : stop;
        for (size_t pixel = first; pixel < stop; pixel++) total += resize_tent(pixel, centre, reach);
        /* Rounding the running sum makes the weights add up to exactly 1. */
        int given = 0;
        for (size_t pixel = first; pixel < stop; pixel++) {
            sum += resize_tent(pixel, centre, reach);
            int due = total > 0 ? (int)(sum / total * (1 << RESIZE_BITS) + 0.5) : 1 << RESIZE_BITS;
            axis->weights[place * axis->taps + pixel - first] = (int16_t)(due - given);
            given = due;
        }
        axis->starts[place] = first, axis->counts[place] = stop - first;
        if (first < axis->first) axis->first = first;
        if (stop > axis->stop) axis->stop = stop;
    }
    return 1;
}

/* Blend the first `end` bytes of `count` rows. */
static void resize_down(const uint8_t *const *rows, const int16_t *weights, size_t count,
                        uint8_t *line, size_t end) {
    for (size_t at = 0; at < end;) {
        int32_t sums[256];
        size_t length = end - at < 256 ? end - at : 256;
        for (size_t one = 0; one < length; one++) sums[one] = RESIZE_HALF;
        for (size_t tap = 0; tap < count; tap++)
            for (size_t one = 0; one < length; one++)
                sums[one] += weights[tap] * rows[tap][at + one];
        for (size_t one = 0; one < length; one++) line[at++] = (uint8_t)(sums[one] >> RESIZE_BITS);
    }
}

/* Make the pixels of a row from `at` on. */
static ALWAYS_INLINE void resize_across(const uint8_t *line, ResizeAxis axis, size_t channels,
                                        uint8_t *out, size_t at, size_t size) {
    for (; at < size; at++) {
        const uint8_t *from = line + (axis.starts[at] - axis.first) * channels;
        const int16_t *weights = axis.weights + at * axis.taps;
        int32_t sums[3] = {RESIZE_HALF, RESIZE_HALF, RESIZE_HALF};
        for (size_t tap = 0; tap < axis.taps; tap += 4)
            for (size_t one = tap; one < tap + 4; one++)
                for (size_t channel = 0; channel < channels; channel++)
                    sums[channel] += weights[one] * from[one * channels + channel];
        for (size_t channel = 0; channel < channels; channel++)
            out[at * channels + channel] = (uint8_t)(sums[channel] >> RESIZE_BITS);
    }
}

#ifdef RESIZE_AVX2
RESIZE_AVX2 static ALWAYS_INLINE __m256i resize_two_weights(const int16_t *weights) {
    int32_t both;
    memcpy(&both, weights, sizeof both);
    return _mm256_set1_epi32(both);
}

RESIZE_AVX2 static ALWAYS_INLINE __m256i resize_packed(const __m256i sums[4]) {
    __m256i whole[4];
    for (int part = 0; part < 4; part++) whole[part] = _mm256_srai_epi32(sums[part], RESIZE_BITS);
    return _mm256_packus_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                               _mm256_packs_epi32(whole[2], whole[3]));
}

/* As `resize_down`, for a line of at least 32 bytes. Its last piece overlaps the one before. */
RESIZE_AVX2 static void resize_down_avx2(const uint8_t *const *rows, const int16_t *weights,
                                         size_t count, uint8_t *line, size_t end) {
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(RESIZE_HALF);
    for (size_t next = 0; next < end; next += 32) {
        size_t at = next + 32 > end ? end - 32 : next;
        __m256i sums[4] = {half, half, half, half};
        for (size_t tap = 0; tap < count; tap += 2) {
            __m256i upper = _mm256_loadu_si256((const __m256i *)(rows[tap] + at));
            __m256i lower = _mm256_loadu_si256((const __m256i *)(rows[tap + (tap + 1 < count)] + at));
            __m256i both = resize_two_weights(weights + tap);
            __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
            __m256i parts[4] = {_mm256_unpacklo_epi8(left, zero), _mm256_unpackhi_epi8(left, zero),
                                _mm256_unpacklo_epi8(right, zero), _mm256_unpackhi_epi8(right, zero)};
            for (int part = 0; part < 4; part++)
                sums[part] = _mm256_add_epi32(sums[part], _mm256_madd_epi16(parts[part], both));
        }
        _mm256_storeu_si256((__m256i *)(line + at), resize_packed(sums));
    }
}

/* Make RGB pixels of two rows at once, one in each half of a register. Return how many. */
RESIZE_AVX2 static ALWAYS_INLINE size_t resize_across_by_fours(uint8_t *const lines[2], ResizeAxis axis,
                                                               size_t taps, uint8_t *const out[2],
                                                               size_t size) {
#define BOTH_HALVES(...) _mm256_broadcastsi128_si256(_mm_setr_epi8(__VA_ARGS__))
    const __m256i near = BOTH_HALVES(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
    const __m256i far = BOTH_HALVES(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
    const __m256i tight = BOTH_HALVES(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
#undef BOTH_HALVES
    const uint8_t *upper = lines[0], *lower = lines[1];
    uint8_t *upper_out = out[0], *lower_out = out[1];
    size_t at = 0;
    /* Four pixels are stored as 16 bytes, which reach into the sixth. */
    for (; at + 6 <= size; at += 4) {
        __m256i sums[4];
        for (size_t one = 0; one < 4; one++) {
            size_t place = (axis.starts[at + one] - axis.first) * 3;
            const int16_t *weights = axis.weights + (at + one) * taps;
            __m256i sum = _mm256_set1_epi32(RESIZE_HALF);
            for (size_t tap = 0; tap < taps; tap += 4, place += 12) {
                __m256i pixels = _mm256_inserti128_si256(
                    _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)(upper + place))),
                    _mm_loadu_si128((const __m128i *)(lower + place)), 1);
                sum = _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, near),
                                                              resize_two_weights(weights + tap)));
                sum = _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, far),
                                                              resize_two_weights(weights + tap + 2)));
            }
            sums[one] = sum;
        }
        __m256i made = _mm256_shuffle_epi8(resize_packed(sums), tight);
        _mm_storeu_si128((__m128i *)(upper_out + at * 3), _mm256_castsi256_si128(made));
        _mm_storeu_si128((__m128i *)(lower_out + at * 3), _mm256_extracti128_si256(made, 1));
    }
    return at;
}

RESIZE_AVX2 static size_t resize_across_avx2(uint8_t *const lines[2], ResizeAxis axis,
                                             uint8_t *const out[2], size_t size) {
    return axis.taps == 4 ? resize_across_by_fours(lines, axis, 4, out, size)
                          : resize_across_by_fours(lines, axis, axis.taps, out, size);
}
#endif

/* One scaling. Its user fills in the first part, and then `rows` between `resize_open` and the use
 * of each row. */
typedef struct {
    Py_ssize_t source_height, source_width, channels;
    double top, left, tall, wide; /* the box */
    Py_ssize_t height, width;
    int mirrors, vectors;

    ResizeAxis down, across;
    const uint8_t **rows; /* of the source, each from its pixel `across.first` on */
    uint8_t *lines[2];
} Resizing;

#define RESIZE_VIEW "(dddd(nn))p"
#define RESIZE_VIEW_OF(job) \
    &(job).top, &(job).left, &(job).tall, &(job).wide, &(job).height, &(job).width, &(job).mirrors

static int resize_has_shape(const Py_buffer *pixels, Py_ssize_t height, Py_ssize_t width,
                            Py_ssize_t channels) {
    return (channels == 1 || channels == 3) && height > 0 && width > 0 && pixels->len % channels == 0 &&
           pixels->len / channels % width == 0 && pixels->len / channels / width == height;
}

/* The box may pass the edge by a rounding error. */
static int resize_fits(const Resizing *job, const Py_buffer *out) {
    return resize_has_shape(out, job->height, job->width, job->channels) && job->top >= 0 &&
           job->left >= 0 && job->tall > 0 && job->wide > 0 &&
           job->top + job->tall <= (double)job->source_height + 1 &&
           job->left + job->wide <= (double)job->source_width + 1;
}

static int resize_open(Resizing *job) {
    if (!resize_axis(&job->down, job->source_height, job->top, job->tall, job->height, 0) ||
        !resize_axis(&job->across, job->source_width, job->left, job->wide, job->width, job->mirrors))
        return 0;
    /* What follows a line's pixels is read with weights of 0. */
    size_t room = (job->across.stop - job->across.first + job->across.taps) * job->channels + RESIZE_SLACK;
    if (!(job->rows = calloc(1, job->down.stop * sizeof *job->rows + 2 * room))) return 0;
    job->lines[0] = (uint8_t *)(job->rows + job->down.stop), job->lines[1] = job->lines[0] + room;
#ifdef RESIZE_AVX2
    job->vectors = job->vectors && __builtin_cpu_supports("avx2");
#endif
    return 1;
}

static void resize_close(Resizing *job) {
    free(job->down.starts);
    free(job->across.starts);
    free(job->rows);
}

static void resize_line(const Resizing *job, size_t row, uint8_t *line) {
    const uint8_t *const *rows = job->rows + job->down.starts[row];
    const int16_t *weights = job->down.weights + row * job->down.taps;
    size_t count = job->down.counts[row], end = (job->across.stop - job->across.first) * job->channels;
#ifdef RESIZE_AVX2
    if (job->vectors && end >= 32) {
        resize_down_avx2(rows, weights, count, line, end);
        return;
    }
#endif
    resize_down(rows, weights, count, line, end);
}

/* Make a row of the result. Rows come in their order, and each pair is finished together. */
static void resize_row(const Resizing *job, size_t row, uint8_t *out) {
    size_t width = job->width, stride = width * job->channels, second = row % 2, done = 0;
    resize_line(job, row, job->lines[second]);
    if (!second && row + 1 < (size_t)job->height) return;
    uint8_t *const lines[2] = {job->lines[0], job->lines[second]};
    uint8_t *const made[2] = {out + (row - second) * stride, out + row * stride};
#ifdef RESIZE_AVX2
    if (job->vectors && job->channels == 3) done = resize_across_avx2(lines, job->across, made, width);
#endif
    for (size_t one = 0; one <= second; one++) {
        if (job->channels == 3) resize_across(lines[one], job->across, 3, made[one], done, width);
        else resize_across(lines[one], job->across, 1, made[one], done, width);
    }
}

static PyObject *resize(PyObject *module, PyObject *arguments) {
    Py_buffer from, out;
    Resizing job = {.vectors = 1};
    if (!PyArg_ParseTuple(arguments, "y*(nnn)" RESIZE_VIEW "w*|p", &from, &job.source_height,
                          &job.source_width, &job.channels, RESIZE_VIEW_OF(job), &out, &job.vectors))
        return NULL;
    int done = 0, fits = resize_has_shape(&from, job.source_height, job.source_width, job.channels) &&
                         resize_fits(&job, &out);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        if ((done = resize_open(&job))) {
            for (size_t row = job.down.first; row < job.down.stop; row++)
                job.rows[row] =
                    (const uint8_t *)from.buf + (row * job.source_width + job.across.first) * job.channels;
            for (size_t row = 0; row < (size_t)job.height; row++) resize_row(&job, row, out.buf);
        }
        resize_close(&job);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&from);
    PyBuffer_Release(&out);
    return fits && !done ? PyErr_NoMemory() : outcome(fits);
}
