/* Turns columns into rows and back. rows_kernel.py documents both, and holds their twins. */

#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Rows are moved a tile at a time, so that each column's cache lines are used whole. */
enum { GATHER_TILE = 64, GATHER_AHEAD = 64, SCATTER_TILE = 16, SCATTER_AHEAD = 128 };
enum { VECTOR = 16, LINE = 64, PREFETCHED = 4 * LINE };

/* With a constant width, memcpy becomes one move. */
#define BY_WIDTH(width, LOOP) \
    switch (width) {          \
    case 1: LOOP(1); break;   \
    case 2: LOOP(2); break;   \
    case 4: LOOP(4); break;   \
    case 8: LOOP(8); break;   \
    default: LOOP(width);     \
    }

static inline size_t place_at(const Py_buffer *places, size_t row, size_t size) {
    uint64_t place;
    memcpy(&place, (const char *)places->buf + row * sizeof place, sizeof place);
    if (place >= size) place -= size;
    return place < size ? (size_t)place : size;
}

/* Return how many of a tile's columns can be turned in squares, a vector to a side. */
static ALWAYS_INLINE size_t in_squares(size_t rows, size_t columns, size_t width) {
    if ((width != 4 && width != 8) || rows % (VECTOR / width)) return 0;
    return columns - columns % (VECTOR / width);
}

/* to[i][to_at + j] = from[j][from_at + i] over one square, where places count values. */
static ALWAYS_INLINE void turn_square(char *const *to, size_t to_at, char *const *from,
                                      size_t from_at, size_t width) {
#ifdef __SSE2__
#define LOAD(j) _mm_loadu_si128((const __m128i *)(from[j] + from_at * width))
#define STORE(i, vector) _mm_storeu_si128((__m128i *)(to[i] + to_at * width), vector)
    __m128i a = LOAD(0), b = LOAD(1);
    if (width == 4) {
        __m128i c = LOAD(2), d = LOAD(3);
        __m128i low = _mm_unpacklo_epi32(a, b), next_low = _mm_unpacklo_epi32(c, d);
        __m128i high = _mm_unpackhi_epi32(a, b), next_high = _mm_unpackhi_epi32(c, d);
        STORE(2, _mm_unpacklo_epi64(high, next_high));
        STORE(3, _mm_unpackhi_epi64(high, next_high));
        a = low, b = next_low;
    }
    STORE(0, _mm_unpacklo_epi64(a, b));
    STORE(1, _mm_unpackhi_epi64(a, b));
#else
    for (size_t i = 0; i < VECTOR / width; i++)
        for (size_t j = 0; j < VECTOR / width; j++)
            memcpy(to[i] + (to_at + j) * width, from[j] + (from_at + i) * width, width);
#endif
}

/* `pitch` is the bytes from one column of `out` to the next. */
static ALWAYS_INLINE void gather_tile(char *out, size_t pitch, char *const *rows, size_t tile,
                                      size_t columns, size_t width) {
    size_t column = 0, side = VECTOR / width;
    for (; column < in_squares(tile, columns, width); column += side) {
        char *to[4];
        for (size_t i = 0; i < side; i++) to[i] = out + (column + i) * pitch;
        for (size_t row = 0; row < tile; row += side) turn_square(to, row, rows + row, column, width);
    }
    for (; column < columns; column++)
        for (size_t row = 0; row < tile; row++)
            memcpy(out + column * pitch + row * width, rows[row] + column * width, width);
}

static int gather(const Py_buffer *store, const Py_buffer *places, char *out, size_t count,
                  size_t columns, size_t width) {
    size_t stride = columns * width, size = (size_t)store->len / stride;
    for (size_t first = 0, asked = 0; first < count; first += GATHER_TILE) {
        size_t tile = count - first < GATHER_TILE ? count - first : GATHER_TILE;
        for (; asked < count && asked < first + tile + GATHER_AHEAD; asked++) {
            const char *row = (const char *)store->buf + place_at(places, asked, size) * stride;
            for (size_t at = 0; at < stride && at < PREFETCHED; at += LINE) PREFETCH_L2(row + at);
        }
        char *rows[GATHER_TILE];
        for (size_t row = 0; row < tile; row++) {
            size_t place = place_at(places, first + row, size);
            if (place == size) return 0;
            rows[row] = (char *)store->buf + place * stride;
        }
#define GATHER(bytes) gather_tile(out + first * bytes, count * bytes, rows, tile, columns, bytes)
        BY_WIDTH(width, GATHER)
    }
    return 1;
}

static ALWAYS_INLINE void scatter_tile(char *rows, const Py_buffer *from, size_t first, size_t tile,
                                       size_t columns, size_t width) {
    size_t column = 0, side = VECTOR / width, stride = columns * width;
    for (; column < in_squares(tile, columns, width); column += side) {
        char *values[4], *to[4];
        for (size_t j = 0; j < side; j++) values[j] = from[column + j].buf;
        for (size_t row = first; row < first + tile; row += side) {
            for (size_t i = 0; i < side; i++) to[i] = rows + (row + i) * stride;
            turn_square(to, column, values, row, width);
        }
    }
    for (; column < columns; column++) {
        const char *values = from[column].buf;
        for (size_t row = first; row < first + tile; row++)
            memcpy(rows + row * stride + column * width, values + row * width, width);
    }
}

static void scatter(char *rows, const Py_buffer *from, size_t count, size_t columns, size_t width) {
    size_t stride = columns * width;
    for (size_t first = 0; first < count; first += SCATTER_TILE) {
        size_t tile = count - first < SCATTER_TILE ? count - first : SCATTER_TILE;
        size_t later = first + SCATTER_AHEAD;
        if (later + tile <= count) {
            for (size_t at = 0; at < tile * stride; at += LINE) PREFETCH_L2(rows + later * stride + at);
            for (size_t column = 0; column < columns; column++)
                PREFETCH_L2((const char *)from[column].buf + later * width);
        }
#define SCATTER(bytes) scatter_tile(rows, from, first, tile, columns, bytes)
        BY_WIDTH(width, SCATTER)
    }
}

static PyObject *outcome(int fits) {
    if (fits) return Py_NewRef(Py_None);
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "The rows do not fit their buffers.");
    return NULL;
}

static PyObject *take_rows(PyObject *module, PyObject *arguments) {
    Py_buffer store, places, out;
    Py_ssize_t columns;
    if (!PyArg_ParseTuple(arguments, "y*y*w*n", &store, &places, &out, &columns)) return NULL;
    size_t count = (size_t)places.len / sizeof(uint64_t);
    int fits = columns > 0;
    if (fits && count && out.len) {
        size_t width = (size_t)out.len / count / (size_t)columns;
        Py_BEGIN_ALLOW_THREADS
        fits = width && gather(&store, &places, out.buf, count, (size_t)columns, width);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&store);
    PyBuffer_Release(&places);
    PyBuffer_Release(&out);
    return outcome(fits);
}

static PyObject *put_rows(PyObject *module, PyObject *arguments) {
    Py_buffer rows;
    PyObject *given;
    Py_ssize_t width, held = 0;
    if (!PyArg_ParseTuple(arguments, "w*O!n", &rows, &PyTuple_Type, &given, &width)) return NULL;
    Py_ssize_t columns = PyTuple_Size(given);
    Py_buffer *from = PyMem_Calloc((size_t)columns, sizeof *from);
    int fits = from && columns > 0 && width > 0;
    if (!from) PyErr_NoMemory();
    while (fits && held < columns) {
        fits = PyObject_GetBuffer(PyTuple_GetItem(given, held), from + held, PyBUF_SIMPLE) == 0;
        if (fits) fits = from[held++].len == rows.len / columns;
    }
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        scatter(rows.buf, from, (size_t)(rows.len / columns / width), columns, width);
        Py_END_ALLOW_THREADS
    }
    while (held) PyBuffer_Release(from + --held);
    PyMem_Free(from);
    PyBuffer_Release(&rows);
    return outcome(fits);
}
