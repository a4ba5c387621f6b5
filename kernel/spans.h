/* Copies the rows of a ragged column to their places. ragged.py documents it, and holds its fallback. */

#include <stdint.h>
#include <string.h>

enum { SPANS_AHEAD = 8, SPAN_PREFETCHED = 512 };

typedef struct {
    const char *from;
    size_t to, bytes;
} RowCopy;

/* Tell whether `length` values from `start` on lie within a buffer of `size` values. */
static inline int span_within(uint64_t start, uint64_t length, uint64_t size) {
    return start <= size && length <= size - start;
}

static PyObject *copy_spans(PyObject *module, PyObject *arguments) {
    PyObject *owners;
    Py_buffer starts, lengths, places, out;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(arguments, "O!y*y*y*w*n", &PyList_Type, &owners, &starts, &lengths,
                          &places, &out, &width))
        return NULL;
    Py_ssize_t rows = PyList_Size(owners), count = 0;
    RowCopy *spans = PyMem_Calloc((size_t)rows + 1, sizeof *spans);
    if (!spans) PyErr_NoMemory();
    int fits = spans && width > 0 && starts.len == 8 * rows && lengths.len == starts.len &&
               places.len == starts.len;
    for (Py_ssize_t row = 0; fits && row < rows; row++) {
        uint64_t start = id_at(starts.buf, row), length = id_at(lengths.buf, row);
        uint64_t place = id_at(places.buf, row);
        if (!length) continue;
        /* A memoryview's bytes stay where they are while it lives, and the GIL is held throughout. */
        PyObject *owner = PyList_GetItem(owners, row);
        Py_buffer values;
        fits = PyMemoryView_Check(owner) && PyObject_GetBuffer(owner, &values, PyBUF_SIMPLE) == 0;
        if (!fits) break;
        fits = span_within(start, length, (uint64_t)(values.len / width)) &&
               span_within(place, length, (uint64_t)(out.len / width));
        if (fits)
            spans[count++] = (RowCopy){(const char *)values.buf + start * width, place * width, length * width};
        PyBuffer_Release(&values);
    }
    for (Py_ssize_t at = -SPANS_AHEAD; fits && at < count; at++) {
        if (at + SPANS_AHEAD < count) {
            RowCopy later = spans[at + SPANS_AHEAD];
            for (size_t byte = 0; byte < later.bytes && byte < SPAN_PREFETCHED; byte += LINE)
                PREFETCH_L2(later.from + byte);
        }
        if (at >= 0) library_memcpy((char *)out.buf + spans[at].to, spans[at].from, spans[at].bytes);
    }
    PyMem_Free(spans);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&lengths);
    PyBuffer_Release(&places);
    PyBuffer_Release(&out);
    return outcome(fits);
}
