/* From records to columns, in two passes: one checks and counts, and one fills. */

typedef struct {
    Sink values, counts, steps;
    size_t total, features;
    int64_t low, high;
} Column;

typedef struct {
    size_t rows;
    Py_buffer *buffers, extents;
    int verify;
    Names names;
    Span *found; /* by column, then by row */
    Column *columns;
    bool objects; /* which columns to fill: those of bytes objects, or the others */
    int fault;
    volatile size_t row; /* read after a bus error */
    size_t column;
} Job;

static inline bool makes_objects(int kind) { return kind == BYTES || kind == PAYLOAD; }

static inline int read_step(Span feature, int kind, Column *column, bool fill) {
    int own, fault = FINE;
    int64_t count = 1;
    if (kind != PAYLOAD)
        fault = read_feature(feature, kind, fill ? &column->values : NULL, &own, &count);
    else if (fill && !pour_object(&column->values, feature)) fault = FRAME;
    if (fault) return fault;
    if (fill) return pour(&column->counts, &count, sizeof count) ? FINE : FRAME;
    column->features++;
    if (count > 0) column->total += (size_t)count;
    if (count < column->low) column->low = count;
    if (count > column->high) column->high = count;
    return FINE;
}

static inline int read_column(Job *job, bool fill) {
    Wanted feature = job->names.features[job->column];
    Column *column = &job->columns[job->column];
    const Span *found = job->found + job->column * job->rows;
    for (size_t row = 0; row < job->rows; row++) {
        int fault;
        int64_t steps = 0;
        job->row = row;
        if (feature.section != SEQUENCE) {
            if ((fault = read_step(found[row], feature.kind, column, fill))) return fault;
            continue;
        }
        FOR_FIELDS(found[row], tag, step, {
            if (tag != TAG(1, DELIMITED)) continue;
            if ((fault = read_step(step, feature.kind, column, fill))) return fault;
            steps++;
        })
        if (fill && !pour(&column->steps, &steps, sizeof steps)) return FRAME;
    }
    bool full = column->values.filled == column->values.room &&
                column->counts.filled == column->counts.room;
    return full ? FINE : FRAME;
}

static inline void ask_ahead(const Job *job, size_t row) {
    if (row >= job->rows) return;
    Span record = record_in(&job->buffers[row], extent_at(&job->extents, row));
    if (!record.at) return;
    for (size_t at = 0; at < size_of(record) && at < AHEAD_BYTES; at += 64)
        __builtin_prefetch(record.at + at);
    __builtin_prefetch(record.end - 1);
}

static inline int open_record(Job *job, size_t row) {
    Extent extent = extent_at(&job->extents, row);
    Span record = record_in(&job->buffers[row], extent);
    if (!record.at || load64(record.at) != extent.size - FRAMING ||
        load32(record.end - 4) != extent.mark)
        return FRAME;
    if (job->verify && !is_intact(record)) return CHECKSUM;
    if (job->names.features[0].kind != PAYLOAD)
        return locate(payload_of(record), &job->names, false, job->found + row, job->rows);
    job->found[row] = payload_of(record);
    return FINE;
}

static void check_and_count(void *argument) {
    Job *job = argument;
    for (size_t row = 0; row < AHEAD; row++) ask_ahead(job, row);
    for (size_t row = 0; row < job->rows; row++) {
        ask_ahead(job, row + AHEAD);
        job->row = row;
        if ((job->fault = open_record(job, row))) return;
    }
    for (job->column = 0; job->column < job->names.count; job->column++) {
        job->columns[job->column] = (Column){.low = INT64_MAX, .high = -1};
        if ((job->fault = read_column(job, false))) return;
    }
}

static void fill(void *argument) {
    Job *job = argument;
    for (job->column = 0; job->column < job->names.count; job->column++)
        if (makes_objects(job->names.features[job->column].kind) == job->objects &&
            (job->fault = read_column(job, true)))
            return;
}

static void run(void (*work)(void *), Job *job, bool release) {
    PyThreadState *state = release ? PyEval_SaveThread() : NULL;
    if (!guarded(work, job)) job->fault = FRAME;
    if (release) PyEval_RestoreThread(state);
}

static PyObject *new_sink(Sink *sink, size_t room, bool objects) {
    Py_ssize_t size = (Py_ssize_t)room;
    PyObject *made = objects ? PyList_New(size) : PyByteArray_FromStringAndSize(NULL, size);
    *sink = (Sink){.list = made, .room = room};
    if (made && !objects) sink->at = (uint8_t *)PyByteArray_AsString(made);
    return made;
}

/* Return the columns, with room for what was counted, and add up their bytes. */
static PyObject *new_columns(Job *job, size_t *bytes) {
    PyObject *columns = PyList_New((Py_ssize_t)job->names.count);
    for (size_t number = 0; columns && number < job->names.count; number++) {
        Wanted feature = job->names.features[number];
        Column *own = &job->columns[number];
        size_t room = own->total * (feature.kind == INTS ? 8 : feature.kind == FLOATS ? 4 : 1);
        PyObject *values = new_sink(&own->values, room, makes_objects(feature.kind));
        PyObject *counts = new_sink(&own->counts, 8 * own->features, false);
        PyObject *steps = new_sink(&own->steps, feature.section == SEQUENCE ? 8 * job->rows : 0, 0);
        long long common = own->low == own->high ? own->low : -1;
        PyObject *column = Py_BuildValue("NNNL", values, counts, steps, common);
        if (!column || PyList_SetItem(columns, (Py_ssize_t)number, column)) Py_CLEAR(columns);
        *bytes += room;
    }
    return columns;
}

static PyObject *parse_job(Job *job) {
    PyObject *columns = NULL;
    size_t bytes = 0;
    raise_guard();
    /* For a single record, too, it is not worth giving up the GIL. */
    run(check_and_count, job, job->rows > 1);
    if (!job->fault && (columns = new_columns(job, &bytes))) {
        run(fill, job, bytes >= LONG_COPY);
        job->objects = true;
        if (!job->fault) run(fill, job, false);
    }
    lower_guard();
    if (!job->fault) return columns;
    Py_XDECREF(columns);
    return PyErr_Occurred() ? NULL : Py_BuildValue("inn", job->fault, job->row, job->column);
}

static PyObject *parse(PyObject *module, PyObject *arguments) {
    Job job = {0};
    PyObject *buffers, *features, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "O!y*pO!", &PyList_Type, &buffers, &job.extents, &job.verify,
                          &PyTuple_Type, &features))
        return NULL;
    size_t held = 0, count = (size_t)PyTuple_Size(features);
    job.rows = (size_t)job.extents.len / sizeof(Extent);
    job.buffers = calloc(job.rows + 1, sizeof(Py_buffer));
    job.found = calloc(job.rows + 1, (count + 1) * sizeof(Span));
    job.columns = calloc(count + 1, sizeof(Column));
    if (!job.buffers || !job.found || !job.columns) PyErr_NoMemory();
    else if (read_names(features, &job.names)) {
        for (; held < job.rows; held++) {
            PyObject *buffer = PyList_GetItem(buffers, (Py_ssize_t)held);
            if (!buffer || PyObject_GetBuffer(buffer, &job.buffers[held], PyBUF_SIMPLE)) break;
        }
        if (held == job.rows) result = parse_job(&job);
    }
    while (held) PyBuffer_Release(&job.buffers[--held]);
    free(job.buffers);
    free(job.found);
    free(job.columns);
    free_names(&job.names);
    PyBuffer_Release(&job.extents);
    return result;
}
