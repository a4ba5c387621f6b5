/* Frames, checks and parses TFRecords without the GIL. fallback.py documents each function. */

#include <stdlib.h>

#include "crc32c.h"
#include "example.h"
#include "guard.h"
#include "helper.h"

enum { HEADER = 12, FRAMING = 16 };

typedef struct {
    uint64_t start;
    uint32_t size, mark;
} Extent;

static inline Extent extent_at(const Py_buffer *extents, size_t row) {
    Extent extent;
    memcpy(&extent, (const char *)extents->buf + row * sizeof extent, sizeof extent);
    return extent;
}

/* Return a record's bytes, or no address if they are not all in the buffer. */
static inline Span record_in(const Py_buffer *buffer, Extent extent) {
    uint64_t size = (uint64_t)buffer->len;
    if (extent.size < FRAMING || extent.start > size || extent.size > size - extent.start)
        return (Span){NULL, NULL};
    const uint8_t *at = (const uint8_t *)buffer->buf + extent.start;
    return (Span){at, at + extent.size};
}

static inline Span payload_of(Span record) { return (Span){record.at + HEADER, record.end - 4}; }

static inline bool is_header(const uint8_t *at) { return checksum(at, 8) == load32(at + 8); }

static bool is_intact(Span record) {
    Span payload = payload_of(record);
    return checksum(payload.at, size_of(payload)) == load32(payload.end);
}

/* `features` must outlive the names, which point into it. */
static bool read_names(PyObject *features, Names *names) {
    names->count = (size_t)PyTuple_Size(features);
    for (names->mask = 7; names->mask < 4 * names->count;) names->mask = 2 * names->mask + 1;
    names->features = calloc(names->count + 1, sizeof(Wanted));
    names->slots = calloc(names->mask + 1, sizeof(size_t));
    if (!names->features || !names->slots) return PyErr_NoMemory();
    for (size_t number = 0; number < names->count; number++) {
        Wanted *own = &names->features[number];
        PyObject *item = PyTuple_GetItem(features, (Py_ssize_t)number);
        if (!PyArg_ParseTuple(item, "iy#i", &own->section, &own->name, &own->length, &own->kind))
            return false;
        if (own->kind < NO_KIND || own->kind > PAYLOAD)
            return PyErr_Format(PyExc_ValueError, "There is no kind %d.", own->kind);
        const uint8_t *name = (const uint8_t *)own->name;
        *slot_of(names, own->section, (Span){name, name + own->length}) = number + 1;
    }
    return true;
}

static void free_names(Names *names) {
    free(names->features);
    free(names->slots);
}

#include "parse.h"
#include "jobs.h"
#include "survey.h"

static PyObject *checksum_of(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    int portable = 0;
    if (!PyArg_ParseTuple(arguments, "y*|p", &data, &portable)) return NULL;
    uint32_t crc = (portable ? crc_by_tables : crc32c)(~0u, data.buf, (size_t)data.len);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(masked(crc));
}

static PyObject *find_header(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    Py_ssize_t found = -1;
    if (!PyArg_ParseTuple(arguments, "y*", &data)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    const uint8_t *bytes = data.buf;
    for (Py_ssize_t at = 0; at <= data.len - HEADER && found < 0; at++)
        if (!(load64(bytes + at) >> 40) && is_header(bytes + at)) found = at;
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    return PyLong_FromSsize_t(found);
}

static PyObject *scan(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    unsigned int limit;
    int verify;
    if (!PyArg_ParseTuple(arguments, "y*Ip", &data, &limit, &verify)) return NULL;
    size_t count = 0;
    Extent *extents = malloc(((size_t)data.len / FRAMING + 1) * sizeof(Extent));
    Py_BEGIN_ALLOW_THREADS
    const uint8_t *bytes = data.buf;
    for (uint64_t at = 0; extents && at + FRAMING <= (uint64_t)data.len;) {
        uint64_t length = load64(bytes + at);
        if (length > limit || length > UINT32_MAX - FRAMING) break;
        Extent extent = {at, (uint32_t)length + FRAMING, 0};
        Span record = record_in(&data, extent);
        if (!record.at || (verify && !(is_header(record.at) && is_intact(record)))) break;
        extent.mark = load32(record.end - 4);
        extents[count++] = extent;
        at += extent.size;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    if (!extents) return PyErr_NoMemory();
    PyObject *result = PyBytes_FromStringAndSize((char *)extents, count * sizeof(Extent));
    free(extents);
    return result;
}
