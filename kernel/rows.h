/* Turns columns into rows and back. rows_kernel.py documents both, and holds their twins. */

#include <stdint.h>
#include <string.h>

/* Rows are moved a tile at a time, so that each column's cache lines are used whole. */
enum { TILE = 16, ROWS_AHEAD = 2 * TILE, LINE = 64, PREFETCHED = 4 * LINE };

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

static int gather(const Py_buffer *store, const Py_buffer *places, char *out, size_t count,
                  size_t columns, size_t width) {
    size_t stride = columns * width, size = (size_t)store->len / stride;
    for (size_t first = 0, asked = 0; first < count; first += TILE) {
        size_t tile = count - first < TILE ? count - first : TILE;
        for (; asked < count && asked < first + TILE + ROWS_AHEAD; asked++) {
            const char *row = (const char *)store->buf + place_at(places, asked, size) * stride;
            for (size_t at = 0; at < stride && at < PREFETCHED; at += LINE)
                __builtin_prefetch(row + at);
        }
        const char *rows[TILE];
        for (size_t row = 0; row < tile; row++) {
            size_t place = place_at(places, first + row, size);
            if (place == size) return 0;
            rows[row] = (const char *)store->buf + place * stride;
        }
#define GATHER(bytes)                                   \
    for (size_t column = 0; column < columns; column++) \
        for (size_t row = 0; row < tile; row++)         \
    memcpy(out + (column * count + first + row) * bytes, rows[row] + column * bytes, bytes)
        BY_WIDTH(width, GATHER)
    }
    return 1;
}

static void scatter(char *rows, const Py_buffer *from, size_t count, size_t columns, size_t width) {
    size_t stride = columns * width;
    for (size_t first = 0; first < count; first += TILE) {
        size_t stop = count - first < TILE ? count : first + TILE;
#define SCATTER(bytes)                                                   \
    for (size_t column = 0; column < columns; column++) {                \
        const char *values = from[column].buf;                           \
        for (size_t row = first; row < stop; row++)                      \
            memcpy(rows + row * stride + column * bytes, values + row * bytes, bytes); \
    }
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
