/* The making and the end of a job, and the functions that Python calls for one. */

enum { RECENT_BUFFERS = 64 };

/* Return the number of the last of `firsts` that is not above `id`. */
INLINE size_t owner_of(const Py_buffer *firsts, uint64_t id) {
    size_t low = 0;
    for (size_t count = (size_t)firsts->len / 8; count > 1; count -= count / 2)
        low += load64((uint8_t *)firsts->buf + 8 * (low + count / 2)) <= id ? count / 2 : 0;
    return low;
}

/* Find each row's record, and hold the buffers that they lie in. */
static bool find_rows(Job *job, PyObject *buffers, const Py_buffer *firsts,
                      const Py_buffer *extents, const Py_buffer *ids) {
    struct {
        size_t owner;
        Py_buffer *buffer;
    } recent[RECENT_BUFFERS] = {{0}}, *own;
    for (size_t row = 0; row < job->row_count; row++) {
        uint64_t id = load64((uint8_t *)ids->buf + 8 * row);
        if (id >= (size_t)extents->len / sizeof(Extent))
            return PyErr_Format(PyExc_IndexError, "There is no record %lld.", (long long)id);
        __builtin_prefetch((Extent *)extents->buf + id);
        job->rows[row].id = id;
    }
    for (Row *row = job->rows; row < job->rows + job->row_count; row++) {
        size_t owner = owner_of(firsts, row->id);
        own = &recent[owner % RECENT_BUFFERS];
        if (!own->buffer || own->owner != owner) {
            Py_buffer *held = &job->held[job->held_count];
            PyObject *key = PyLong_FromSize_t(owner);
            PyObject *buffer = key ? PyObject_GetItem(buffers, key) : NULL;
            bool got = buffer && !PyObject_GetBuffer(buffer, held, PyBUF_SIMPLE);
            Py_XDECREF(key);
            Py_XDECREF(buffer);
            if (!got) return false;
            own->owner = owner, own->buffer = held, job->held_count++;
        }
        Extent extent = extent_at(extents, row->id);
        row->record = record_in(own->buffer, extent), row->mark = extent.mark;
    }
    return true;
}

static void free_job(Job *job) {
    take_back(&job->errand);
    while (job->held_count) PyBuffer_Release(&job->held[--job->held_count]);
    for (Column *own = job->columns; own && own < job->columns + job->names.count; own++)
        free(own->values.bytes), free(own->counts.bytes), free(own->steps.bytes);
    free(job->held), free(job->rows), free(job->found), free(job->columns);
    free_names(&job->names);
    Py_XDECREF(job->features);
    free(job);
}

static Job *new_job(PyObject *arguments) {
    Job *job = calloc(1, sizeof(Job));
    if (!job) return (Job *)PyErr_NoMemory();
    Py_buffer firsts, extents, ids;
    PyObject *buffers, *features;
    bool made = false;
    if (PyArg_ParseTuple(arguments, "Oy*y*y*pO!", &buffers, &firsts, &extents, &ids, &job->verify,
                         &PyTuple_Type, &features)) {
        size_t count = (size_t)PyTuple_Size(features);
        job->features = Py_NewRef(features);
        job->row_count = (size_t)ids.len / 8;
        job->held = malloc((job->row_count + 1) * sizeof(Py_buffer));
        job->rows = calloc(job->row_count + AHEAD, sizeof(Row));
        job->found = calloc(count + 1, sizeof(Span));
        job->columns = calloc(count + 1, sizeof(Column));
        if (!job->held || !job->rows || !job->found || !job->columns) PyErr_NoMemory();
        else made = read_names(features, &job->names);
        made = made && find_rows(job, buffers, &firsts, &extents, &ids);
        PyBuffer_Release(&firsts), PyBuffer_Release(&extents), PyBuffer_Release(&ids);
    }
    if (!made) free_job(job);
    return made ? job : NULL;
}

static PyObject *parse(PyObject *module, PyObject *arguments) {
    Job *job = new_job(arguments);
    if (!job) return NULL;
    PyObject *result = finish(job);
    free_job(job);
    return result;
}

static void free_ticket(PyObject *ticket) { free_job(PyCapsule_GetPointer(ticket, "job")); }

static PyObject *begin(PyObject *module, PyObject *arguments) {
    Job *job = new_job(arguments);
    if (!job) return NULL;
    PyObject *ticket = PyCapsule_New(job, "job", free_ticket);
    if (ticket) hand_over(&job->errand, read_job, job);
    else free_job(job);
    return ticket;
}

static PyObject *collect(PyObject *module, PyObject *ticket) {
    Job *job = PyCapsule_GetPointer(ticket, "job");
    return job ? finish(job) : NULL;
}
