/* Packs documents into rows. packing/segments.py and packing/fitting.py document it, and hold the
   fallbacks. */

#include <stdint.h>
#include <string.h>

enum { IGNORED_LABEL = -100, SEGMENTS_AHEAD = 2, SEGMENT_PREFETCHED = 1024 };

typedef struct {
    int64_t document, source;
    int32_t count, size;
} Segment;

/* Where a segment's values lie. `kind` is their width in bytes, negated if they have a sign. */
typedef struct {
    const char *from;
    int kind;
} Values;

static ALWAYS_INLINE Segment segment_at(const char *segments, size_t number) {
    Segment segment;
    memcpy(&segment, segments + number * sizeof segment, sizeof segment);
    return segment;
}

/* Return the run that holds `place`, given where each of them starts and the last ends, or -1. */
static Py_ssize_t run_of(const Py_buffer *starts, uint64_t place) {
    Py_ssize_t low = 0, high = starts->len / 8 - 1;
    if (high < 1 || place < id_at(starts->buf, 0) || place >= id_at(starts->buf, high)) return -1;
    while (high - low > 1) {
        Py_ssize_t middle = low + (high - low) / 2;
        if (id_at(starts->buf, middle) <= place) low = middle;
        else high = middle;
    }
    return low;
}

static PyObject *item_at(PyObject *mapping, Py_ssize_t number) {
    PyObject *key = PyLong_FromSsize_t(number), *item = key ? PyObject_GetItem(mapping, key) : NULL;
    Py_XDECREF(key);
    return item;
}

/* Append the segments of one row of a block's layout to a bytearray. */
static int append_row(PyObject *found, PyObject *layout, uint64_t row) {
    Py_buffer firsts, segments;
    if (!PyArg_ParseTuple(layout, "y*y*", &firsts, &segments)) return 0;
    int fits = row + 1 < (uint64_t)firsts.len / 8;
    uint64_t first = fits ? id_at(firsts.buf, row) : 0;
    uint64_t count = fits ? id_at(firsts.buf, row + 1) - first : 0;
    Py_ssize_t held = PyByteArray_Size(found);
    fits = fits && span_within(first, count, (uint64_t)segments.len / sizeof(Segment)) &&
           PyByteArray_Resize(found, held + (Py_ssize_t)(count * sizeof(Segment))) == 0;
    if (fits)
        memcpy(PyByteArray_AsString(found) + held,
               (const char *)segments.buf + first * sizeof(Segment), count * sizeof(Segment));
    PyBuffer_Release(&firsts);
    PyBuffer_Release(&segments);
    return fits;
}

static PyObject *row_segments(PyObject *module, PyObject *arguments) {
    Py_buffer rows, starts;
    PyObject *layouts;
    if (!PyArg_ParseTuple(arguments, "y*y*O", &rows, &starts, &layouts)) return NULL;
    PyObject *found = PyByteArray_FromStringAndSize(NULL, 0);
    int fits = found != NULL;
    for (Py_ssize_t at = 0; fits && at < rows.len / 8; at++) {
        uint64_t row = id_at(rows.buf, at);
        Py_ssize_t block = run_of(&starts, row);
        PyObject *layout = block < 0 ? NULL : item_at(layouts, block);
        fits = layout && append_row(found, layout, row - id_at(starts.buf, block));
        Py_XDECREF(layout);
    }
    PyBuffer_Release(&rows);
    PyBuffer_Release(&starts);
    if (fits) return found;
    Py_XDECREF(found);
    return outcome(0);
}

/* Tell whether the segments fill exactly `places` values. */
static int segments_fill(const Py_buffer *segments, uint64_t places) {
    uint64_t filled = 0;
    for (size_t number = 0; number < (size_t)segments->len / sizeof(Segment); number++) {
        Segment segment = segment_at(segments->buf, number);
        if (segment.count < 0 || segment.size < segment.count) return 0;
        filled += (uint64_t)segment.size;
    }
    return filled == places;
}

/* Find each segment's values. `held` keeps their memoryviews, and so their bytes, alive. */
static int find_values(const Py_buffer *segments, const Py_buffer *starts, PyObject *shards,
                       PyObject *held, Values *found) {
    Py_ssize_t current = -1;
    Py_buffer values = {0};
    int kind = 0;
    for (size_t number = 0; number < (size_t)segments->len / sizeof(Segment); number++) {
        Segment segment = segment_at(segments->buf, number);
        if (!segment.count) continue;
        Py_ssize_t shard = run_of(starts, (uint64_t)segment.source);
        if (shard < 0) return 0;
        if (shard != current) {
            PyObject *view = item_at(shards, current = shard);
            int fits = view && PyMemoryView_Check(view) && PyList_Append(held, view) == 0 &&
                       PyObject_GetBuffer(view, &values, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) == 0;
            Py_XDECREF(view);
            if (!fits) return 0;
            char code = values.format[strlen(values.format) - 1];
            kind = strchr("bhilq", code) ? -1 : strchr("BHILQ", code) ? 1 : 0;
            kind *= (int)values.itemsize;
            Py_buffer lent = values;
            PyBuffer_Release(&lent);
            if (!kind) return 0;
        }
        uint64_t start = (uint64_t)segment.source - id_at(starts->buf, shard);
        if (!span_within(start, (uint64_t)segment.count, (uint64_t)(values.len / values.itemsize)))
            return 0;
        found[number] = (Values){(const char *)values.buf + start * values.itemsize, kind};
    }
    return 1;
}

#define WIDEN(type)                                                 \
    for (int32_t at = 0; at < count; at++) {                        \
        type value;                                                 \
        memcpy(&value, values.from + at * sizeof value, sizeof value); \
        out[at] = (int64_t)value;                                   \
    }                                                               \
    break

static ALWAYS_INLINE void widen(Values values, int32_t count, int64_t *__restrict out) {
    switch (values.kind) {
    case 1: WIDEN(uint8_t);
    case -1: WIDEN(int8_t);
    case 2: WIDEN(uint16_t);
    case -2: WIDEN(int16_t);
    case 4: WIDEN(uint32_t);
    case -4: WIDEN(int32_t);
    default: WIDEN(int64_t);
    }
}

/* One call's work. `marks` is NULL, or three arrays of `places`: labels, positions, documents. */
typedef struct {
    const char *segments;
    const Values *found;
    size_t count, places;
    int64_t *out, *marks, closing, padding;
} Packing;

static ALWAYS_INLINE void mark(Segment segment, const int64_t *__restrict tokens,
                               int64_t *__restrict labels, size_t places) {
    int64_t *__restrict positions = labels + places, *__restrict documents = positions + places;
    if (segment.document < 0)
        for (int64_t at = 0; at < segment.size; at++) labels[at] = IGNORED_LABEL;
    else if (segment.size) {
        library_memcpy(labels, tokens, (size_t)segment.size * sizeof *labels);
        labels[0] = IGNORED_LABEL;
    }
    for (int64_t at = 0; at < segment.size; at++) positions[at] = at;
    for (int64_t at = 0; at < segment.size; at++) documents[at] = segment.document;
}

static ALWAYS_INLINE void write_all(Packing job) {
    size_t place = 0;
    for (size_t number = 0; number < job.count; number++) {
        if (number + SEGMENTS_AHEAD < job.count) {
            Values later = job.found[number + SEGMENTS_AHEAD];
            int64_t bytes = (int64_t)segment_at(job.segments, number + SEGMENTS_AHEAD).count * abs(later.kind);
            for (int64_t byte = 0; byte < bytes && byte < SEGMENT_PREFETCHED; byte += LINE)
                PREFETCH_L2(later.from + byte);
        }
        Segment segment = segment_at(job.segments, number);
        int64_t *out = job.out + place;
        widen(job.found[number], segment.count, out);
        int64_t rest = segment.document < 0 ? job.padding : job.closing;
        for (int32_t at = segment.count; at < segment.size; at++) out[at] = rest;
        if (job.marks) mark(segment, out, job.marks + place, job.places);
        place += (size_t)segment.size;
    }
}

static void write_plain(Packing job) { write_all(job); }

static void (*write_best)(Packing) = write_plain;

#if defined(__GNUC__) && defined(__x86_64__)
__attribute__((target("avx2"))) static void write_avx2(Packing job) { write_all(job); }

static void set_up_pack(void) {
    if (__builtin_cpu_supports("avx2")) write_best = write_avx2;
}
#else
static void set_up_pack(void) {}
#endif

/* A call's work with all that it needs alive, so that another thread can do it. */
typedef struct {
    Errand errand;
    Packing packing;
    Py_buffer segments, out;
    PyObject *held;
    bool is_written;
} Writing;

static void free_writing(Writing *job) {
    take_back(&job->errand);
    Py_XDECREF(job->held);
    PyMem_Free((void *)job->packing.found);
    PyBuffer_Release(&job->segments);
    PyBuffer_Release(&job->out);
    PyMem_Free(job);
}

static Writing *new_writing(PyObject *arguments) {
    Py_buffer starts;
    PyObject *shards;
    long long closing, padding;
    int marked;
    Writing *job = PyMem_Calloc(1, sizeof *job);
    if (!job) return (Writing *)PyErr_NoMemory();
    if (!PyArg_ParseTuple(arguments, "y*y*Ow*LLp", &job->segments, &starts, &shards, &job->out,
                          &closing, &padding, &marked)) {
        PyMem_Free(job);
        return NULL;
    }
    size_t count = (size_t)job->segments.len / sizeof(Segment);
    size_t places = (size_t)job->out.len / (marked ? 32 : 8);
    Values *found = PyMem_Calloc(count + 1, sizeof *found);
    int64_t *values = job->out.buf, *marks = marked ? values + places : NULL;
    job->packing = (Packing){job->segments.buf, found, count, places, values, marks, closing, padding};
    job->held = found ? PyList_New(0) : PyErr_NoMemory();
    int fits = job->held && (uintptr_t)values % 8 == 0 && segments_fill(&job->segments, places) &&
               find_values(&job->segments, &starts, shards, job->held, found);
    PyBuffer_Release(&starts);
    if (fits) return job;
    free_writing(job);
    return (Writing *)outcome(0);
}

static PyObject *write_segments(PyObject *module, PyObject *arguments) {
    Writing *job = new_writing(arguments);
    if (!job) return NULL;
    Py_BEGIN_ALLOW_THREADS
    write_best(job->packing);
    Py_END_ALLOW_THREADS
    free_writing(job);
    Py_RETURN_NONE;
}

static void write_unguarded(void *job) { write_best(((Writing *)job)->packing); }

static void write_guarded(void *job) { ((Writing *)job)->is_written = guarded(write_unguarded, job); }

static void free_writing_ticket(PyObject *ticket) {
    free_writing(PyCapsule_GetPointer(ticket, "writing"));
}

/* As `write_segments`, on the kernel's thread. Return a ticket for `collect_segments`. */
static PyObject *begin_segments(PyObject *module, PyObject *arguments) {
    Writing *job = new_writing(arguments);
    if (!job) return NULL;
    PyObject *ticket = PyCapsule_New(job, "writing", free_writing_ticket);
    if (ticket) hand_over(&job->errand, write_guarded, job);
    else free_writing(job);
    return ticket;
}

static void write_unless_begun(Writing *job) {
    if (!take_back(&job->errand)) return;
    raise_guard();
    write_guarded(job);
    lower_guard();
}

/* Finish a ticket's work, and return whether its files could be read. Rather than wait for the
   kernel's thread, do the work of a later ticket, unless that is None. */
static PyObject *collect_segments(PyObject *module, PyObject *arguments) {
    PyObject *ticket, *later;
    if (!PyArg_ParseTuple(arguments, "OO", &ticket, &later)) return NULL;
    Writing *job = PyCapsule_GetPointer(ticket, "writing");
    Writing *spare = job && later != Py_None ? PyCapsule_GetPointer(later, "writing") : NULL;
    if (PyErr_Occurred()) return NULL;
    Py_BEGIN_ALLOW_THREADS
    if (spare && is_under_way(&job->errand)) write_unless_begun(spare);
    write_unless_begun(job);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(job->is_written);
}

/* Return the first of some rising keys that is not below `key`. */
static size_t first_from(const uint64_t *keys, size_t count, uint64_t key) {
    size_t low = 0;
    while (count) {
        size_t half = count / 2, is_below = keys[low + half] < key;
        low += is_below ? half + 1 : 0;
        count = is_below ? count - half - 1 : half;
    }
    return low;
}

static PyObject *best_fit(PyObject *module, PyObject *arguments) {
    Py_buffer sizes, rows;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "y*nw*", &sizes, &length, &rows)) return NULL;
    size_t count = (size_t)sizes.len / 8, open = 0;
    /* The rows that have room, in rising order. Each key is the room, and then the row. */
    uint64_t *keys = PyMem_Malloc((count + 1) * sizeof *keys), made = 0;
    if (!keys) PyErr_NoMemory();
    int fits = keys && rows.len == sizes.len && count <= UINT32_MAX && length > 0 && length <= INT32_MAX;
    for (size_t item = 0; fits && item < count; item++) {
        uint64_t size = id_at(sizes.buf, item);
        if (!(fits = size <= (uint64_t)length)) break;
        size_t at = first_from(keys, open, size << 32);
        if (at == open) keys[open++] = (uint64_t)length << 32 | made++;
        uint64_t key = keys[at] - (size << 32), row = key & UINT32_MAX;
        memcpy((char *)rows.buf + 8 * item, &row, sizeof row);
        if (key >> 32) {
            size_t to = first_from(keys, at, key);
            memmove(keys + to + 1, keys + to, (at - to) * sizeof *keys);
            keys[to] = key;
        } else
            memmove(keys + at, keys + at + 1, (--open - at) * sizeof *keys);
    }
    PyMem_Free(keys);
    PyBuffer_Release(&sizes);
    PyBuffer_Release(&rows);
    return outcome(fits);
}
