/* Copies rows by id, asking for the later ones' memory meanwhile. native_gather.py documents it. */

#include <stdint.h>
#include <string.h>

/* Measured: about this many bytes ahead, asked for a line at a time, keeps memory busiest. */
enum { PICK_AHEAD = 8192, PICK_LINE = 64, MOST_AHEAD = 16 };

/* Through a pointer: knowing that a row is short, GCC would copy it by the slow `rep movsq`. */
static void *(*volatile const library_memcpy)(void *, const void *, size_t) = memcpy;

static ALWAYS_INLINE uint64_t id_at(const char *ids, size_t row) {
    uint64_t id;
    memcpy(&id, ids + row * sizeof id, sizeof id);
    return id;
}

/* For rows of a line or more. The last piece of each overlaps the one before. */
static void copy_rows(const char *from, const char *ids, char *out, size_t count, size_t step,
                      size_t width) {
    size_t ahead = PICK_AHEAD / width;
    ahead = ahead < 1 ? 1 : ahead > MOST_AHEAD ? MOST_AHEAD : ahead;
    for (size_t row = 0; row < count; row++, out += width) {
        const char *now = from + id_at(ids, row) * step;
        const char *later = from + id_at(ids, row + ahead < count ? row + ahead : row) * step;
        size_t at = 0;
        for (; at + PICK_LINE < width; at += PICK_LINE) {
            PREFETCH_L2(later + at);
            memcpy(out + at, now + at, PICK_LINE);
        }
        PREFETCH_L2(later + at);
        PREFETCH_L2(later + width - 1);
        memcpy(out + width - PICK_LINE, now + width - PICK_LINE, PICK_LINE);
    }
}

/* For shorter ones. Where `width` is a constant, a value moves in one instruction. */
static ALWAYS_INLINE void copy_values(const char *from, const char *ids, char *out, size_t count,
                                      size_t step, size_t width) {
    for (size_t row = 0; row < count; row++) {
        if (row + MOST_AHEAD < count) __builtin_prefetch(from + id_at(ids, row + MOST_AHEAD) * step);
        const char *now = from + id_at(ids, row) * step;
        if (width == 1 || width == 4 || width == 8) memcpy(out + row * width, now, width);
        else library_memcpy(out + row * width, now, width);
    }
}

static int copy_column(const Py_buffer *from, const Py_buffer *ids, const Py_buffer *out,
                       size_t step) {
    size_t count = (size_t)ids->len / sizeof(uint64_t), width = count ? (size_t)out->len / count : 0;
    if (!width) return 1;
    if (!step || width > (size_t)from->len) return 0;
    uint64_t last = ((size_t)from->len - width) / step, outside = 0;
    for (size_t row = 0; row < count; row++) outside |= id_at(ids->buf, row) > last;
    if (outside) return 0;
    Py_BEGIN_ALLOW_THREADS
    if (width == 8) copy_values(from->buf, ids->buf, out->buf, count, step, 8);
    else if (width == 4) copy_values(from->buf, ids->buf, out->buf, count, step, 4);
    else if (width == 1) copy_values(from->buf, ids->buf, out->buf, count, step, 1);
    else if (width < PICK_LINE) copy_values(from->buf, ids->buf, out->buf, count, step, width);
    else copy_rows(from->buf, ids->buf, out->buf, count, step, width);
    Py_END_ALLOW_THREADS
    return 1;
}

/* Takes a column as (memory, step, shape of a row, dtype), and returns a new array of its rows. */
static PyObject *pick_column(PyObject *empty, PyObject *column, PyObject *rows,
                             const Py_buffer *ids) {
    if (!PyTuple_Check(column) || PyTuple_Size(column) != 4)
        return PyErr_Format(PyExc_TypeError, "A column is a tuple of four.");
    size_t step = PyLong_AsSize_t(PyTuple_GetItem(column, 1));
    PyObject *shape = PyErr_Occurred() ? NULL : PySequence_Concat(rows, PyTuple_GetItem(column, 2));
    if (!shape) return NULL;
    PyObject *array = PyObject_CallFunctionObjArgs(empty, shape, PyTuple_GetItem(column, 3), NULL);
    Py_DECREF(shape);
    Py_buffer from, out;
    int copied = 0;
    if (array && !PyObject_GetBuffer(PyTuple_GetItem(column, 0), &from, PyBUF_SIMPLE)) {
        if (!PyObject_GetBuffer(array, &out, PyBUF_WRITABLE)) {
            copied = copy_column(&from, ids, &out, step);
            if (!copied) PyErr_Format(PyExc_IndexError, "An id lies outside its array.");
            PyBuffer_Release(&out);
        }
        PyBuffer_Release(&from);
    }
    if (!copied) Py_CLEAR(array);
    return array;
}

/* Views ids as contiguous int64, converting them by a function if they are not. */
static int view_ids(PyObject *given, PyObject *convert, Py_buffer *ids) {
    if (!PyObject_GetBuffer(given, ids, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) {
        if (ids->itemsize == 8 && (!strcmp(ids->format, "l") || !strcmp(ids->format, "q"))) return 1;
        PyBuffer_Release(ids);
    } else if (convert) PyErr_Clear();
    if (!convert) return PyErr_Occurred() ? 0 : !!PyErr_Format(PyExc_TypeError, "Ids are int64.");
    PyObject *converted = PyObject_CallFunctionObjArgs(convert, given, NULL);
    int viewed = converted && view_ids(converted, NULL, ids);
    Py_XDECREF(converted);
    return viewed;
}

/* pick(columns, numpy.empty, convert, ids). A list of columns gives a tuple of arrays. */
static PyObject *pick(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "pick takes four arguments.");
    PyObject *columns = arguments[0], *empty = arguments[1], *result = NULL;
    Py_buffer ids;
    if (!view_ids(arguments[3], arguments[2], &ids)) return NULL;
    PyObject *rows = PyTuple_New(ids.ndim);
    for (int axis = 0; rows && axis < ids.ndim; axis++) {
        PyObject *length = PyLong_FromSsize_t(ids.shape[axis]);
        if (!length || PyTuple_SetItem(rows, axis, length)) Py_CLEAR(rows);
    }
    if (rows && !PyList_Check(columns)) result = pick_column(empty, columns, rows, &ids);
    else if (rows) {
        Py_ssize_t size = PyList_Size(columns);
        result = PyTuple_New(size);
        for (Py_ssize_t at = 0; result && at < size; at++) {
            PyObject *column = PyList_GetItem(columns, at);
            PyObject *array = column ? pick_column(empty, column, rows, &ids) : NULL;
            if (!array || PyTuple_SetItem(result, at, array)) Py_CLEAR(result);
        }
    }
    Py_XDECREF(rows);
    PyBuffer_Release(&ids);
    return result;
}
