/* From records to columns. One pass checks and parses, and then the values are copied out. */

/* Rows to ask the memory for ahead of their turn, and the bytes of each. */
enum { AHEAD = 4, AHEAD_BYTES = 1024 };
/* Taking the GIL back can cost milliseconds, so less than this is copied under it. */
enum { LONG_COPY = 1 << 20 };

typedef struct {
    size_t id;
    Span record;
    uint32_t mark;
} Row;

typedef struct {
    Sink values, counts, steps;
    size_t total;
    PyObject *made; /* borrowed: the values, as they are returned */
    char *out;
} Column;

typedef struct {
    Row *rows;
    size_t row_count;
    int verify;
    Names names;
    Span *found;
    Column *columns;
    int fault;
    volatile size_t row; /* read after a bus error */
    size_t column;
    PyObject *features; /* the names point into it */
    Py_buffer *held;    /* the rows point into these */
    size_t held_count;
    Errand errand;
} Job;

INLINE bool makes_objects(int kind) { return kind == BYTES || kind == PAYLOAD; }

INLINE int read_step(Span feature, int kind, Column *column) {
    int64_t count = 1;
    Sink *values = &column->values;
    /* With a constant kind, each of these becomes a loop of its own. */
    int fault = kind == INTS     ? read_feature(feature, INTS, values, &count)
                : kind == FLOATS ? read_feature(feature, FLOATS, values, &count)
                : kind == BYTES  ? read_feature(feature, BYTES, values, &count)
                : kind == RAW    ? read_feature(feature, RAW, values, &count)
                : pour(values, &feature, sizeof feature) ? FINE
                                                         : NO_MEMORY;
    if (fault) return fault;
    if (count > 0) column->total += (size_t)count;
    return pour(&column->counts, &count, sizeof count) ? FINE : NO_MEMORY;
}

static int read_steps(Span list, int kind, Column *column) {
    int64_t steps = 0;
    FOR_FIELDS(list, tag, step, {
        if (tag != TAG(1, DELIMITED)) continue;
        int fault = read_step(step, kind, column);
        if (fault) return fault;
        steps++;
    })
    return pour(&column->steps, &steps, sizeof steps) ? FINE : NO_MEMORY;
}

INLINE void ask_for(Span record, size_t from, size_t to) {
    if (to > size_of(record)) to = size_of(record);
    for (; from < to; from += 64) PREFETCH_L2(record.at + from);
}

INLINE int read_record(Job *job, const Row *row, Span later) {
    Span record = row->record;
    job->column = 0;
    if (!record.at || load64(record.at) != size_of(record) - FRAMING ||
        load32(record.end - 4) != row->mark)
        return FRAME;
    /* In two halves, since a processor can wait for only a few lines at once. */
    ask_for(later, 0, AHEAD_BYTES / 2);
    if (job->verify && !is_intact(record)) return CHECKSUM;
    ask_for(later, AHEAD_BYTES / 2, AHEAD_BYTES);
    if (later.at) PREFETCH_L2(later.end - 1);
    int fault = FINE;
    if (job->names.features[0].kind == PAYLOAD) job->found[0] = payload_of(record);
    else fault = locate(payload_of(record), &job->names, false, job->found);
    for (size_t number = 0; !fault && number < job->names.count; number++) {
        const Wanted *own = &job->names.features[number];
        Span message = job->found[number];
        job->found[number] = (Span){NULL, NULL};
        job->column = number;
        fault = own->section == SEQUENCE ? read_steps(message, own->kind, &job->columns[number])
                                         : read_step(message, own->kind, &job->columns[number]);
    }
    return fault;
}

static void read_records(void *argument) {
    Job *job = argument;
    for (size_t row = 0; row < job->row_count && !job->fault; row++) {
        job->row = row;
        job->fault = read_record(job, &job->rows[row], job->rows[row + AHEAD].record);
    }
}

#define FOR_SPANS(span, sink) \
    for (const Span *span = (Span *)(sink).bytes, *last = span + (sink).filled / sizeof(Span); \
         span < last; span++)

static void copy_numbers(void *argument) {
    Job *job = argument;
    for (size_t number = 0; number < job->names.count; number++) {
        Column *own = &job->columns[number];
        char *out = own->out;
        if (!out || !own->values.filled) continue;
        if (job->names.features[number].kind != RAW)
            memcpy(out, own->values.bytes, own->values.filled);
        else FOR_SPANS(span, own->values) {
            if (last - span > AHEAD) ask_for(span[AHEAD], 0, AHEAD_BYTES);
            memcpy(out, span->at, size_of(*span));
            out += size_of(*span);
        }
    }
}

static void copy_objects(void *argument) {
    Job *job = argument;
    for (size_t number = 0; number < job->names.count; number++) {
        Column *own = &job->columns[number];
        Py_ssize_t place = 0;
        if (own->out || !own->values.filled) continue;
        FOR_SPANS(span, own->values) {
            if (last - span > AHEAD) ask_for(span[AHEAD], 0, AHEAD_BYTES);
            PyObject *bytes = PyBytes_FromStringAndSize((char *)span->at, size_of(*span));
            if (!bytes || PyList_SetItem(own->made, place++, bytes)) {
                job->fault = NO_MEMORY;
                return;
            }
        }
    }
}

static void run(void (*work)(void *), Job *job) {
    if (!guarded(work, job)) job->fault = FRAME;
}

static void read_job(void *job) { run(read_records, job); }

static PyObject *copied(Sink sink) {
    return PyBytes_FromStringAndSize((char *)sink.bytes, (Py_ssize_t)sink.filled);
}

static long long common_count(Sink counts) {
    if (!counts.filled || memcmp(counts.bytes, counts.bytes + 8, counts.filled - 8)) return -1;
    return (long long)load64(counts.bytes);
}

/* Return the columns, with room for their values, and add up the bytes of those. */
static PyObject *new_columns(Job *job, size_t *bytes) {
    PyObject *columns = PyList_New((Py_ssize_t)job->names.count);
    for (size_t number = 0; columns && number < job->names.count; number++) {
        int kind = job->names.features[number].kind;
        Column *own = &job->columns[number];
        Py_ssize_t room = (Py_ssize_t)own->total * (kind == INTS ? 8 : kind == FLOATS ? 4 : 1);
        if (makes_objects(kind)) own->made = PyList_New(room);
        else if ((own->made = PyByteArray_FromStringAndSize(NULL, room)))
            own->out = PyByteArray_AsString(own->made), *bytes += (size_t)room;
        PyObject *column = Py_BuildValue("NNNL", own->made, copied(own->counts), copied(own->steps),
                                         common_count(own->counts));
        if (!column || PyList_SetItem(columns, (Py_ssize_t)number, column)) Py_CLEAR(columns);
    }
    return columns;
}

static PyObject *finish(Job *job) {
    PyObject *columns = NULL;
    size_t bytes = 0;
    raise_guard();
    PyThreadState *state = job->row_count > 1 ? PyEval_SaveThread() : NULL;
    if (take_back(&job->errand)) read_job(job);
    if (state) PyEval_RestoreThread(state);
    if (!job->fault && (columns = new_columns(job, &bytes))) {
        state = bytes >= LONG_COPY ? PyEval_SaveThread() : NULL;
        run(copy_numbers, job);
        if (state) PyEval_RestoreThread(state);
        if (!job->fault) run(copy_objects, job);
    }
    lower_guard();
    if (!job->fault) return columns;
    Py_XDECREF(columns);
    if (job->fault == NO_MEMORY) return PyErr_NoMemory();
    return Py_BuildValue("inn", job->fault, job->row, job->column);
}
