/* Copies rows by id, asking for the later ones' memory meanwhile. picking.py documents it. */

#include <stdint.h>
#include <string.h>

/* Measured: about this many bytes ahead, asked for a piece at a time, keeps memory busiest. */
enum { PICK_AHEAD = 6144, PICK_PIECE = 1024, PICK_LINE = 64, FEWEST_AHEAD = 2, MOST_AHEAD = 16 };

static inline uint64_t id_at(const Py_buffer *ids, size_t row) {
    uint64_t id;
    memcpy(&id, (const char *)ids->buf + row * sizeof id, sizeof id);
    return id;
}

/* Through a pointer: knowing that pieces are short, GCC would copy them by the slow `rep movsq`. */
static void *(*volatile const copy_piece)(void *, const void *, size_t) = memcpy;

static int copy_rows(const Py_buffer *from, const Py_buffer *ids, char *out, size_t count,
                     size_t step, size_t width) {
    uint64_t last = ((size_t)from->len - width) / step;
    for (size_t row = 0; row < count; row++)
        if (id_at(ids, row) > last) return 0;
    size_t ahead = PICK_AHEAD / width;
    ahead = ahead < FEWEST_AHEAD ? FEWEST_AHEAD : ahead > MOST_AHEAD ? MOST_AHEAD : ahead;
    for (size_t row = 0; row < count; row++, out += width) {
        const char *now = (const char *)from->buf + id_at(ids, row) * step;
        const char *later = now;
        if (row + ahead < count) later = (const char *)from->buf + id_at(ids, row + ahead) * step;
        for (size_t at = 0; at < width; at += PICK_PIECE) {
            size_t size = width - at < PICK_PIECE ? width - at : PICK_PIECE;
            for (size_t line = 0; line < size; line += PICK_LINE)
                __builtin_prefetch(later + at + line);
            __builtin_prefetch(later + at + size - 1);
            copy_piece(out + at, now + at, size);
        }
    }
    return 1;
}

static PyObject *pick(PyObject *module, PyObject *arguments) {
    Py_buffer from, ids, out;
    Py_ssize_t step;
    if (!PyArg_ParseTuple(arguments, "y*y*w*n", &from, &ids, &out, &step)) return NULL;
    size_t count = (size_t)ids.len / sizeof(uint64_t), width = count ? (size_t)out.len / count : 0;
    int fits = step > 0 && width <= (size_t)from.len;
    if (fits && width) {
        Py_BEGIN_ALLOW_THREADS
        fits = copy_rows(&from, &ids, out.buf, count, (size_t)step, width);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&from);
    PyBuffer_Release(&ids);
    PyBuffer_Release(&out);
    if (fits) Py_RETURN_NONE;
    return PyErr_Format(PyExc_IndexError, "An id lies outside its array.");
}
