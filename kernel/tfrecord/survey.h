/* What features the records have, and how many values. */

typedef struct {
    int64_t votes[3], kind, gaps, low, high, fewest_steps, most_steps;
} Tally;

static const Tally NOTHING = {.low = INT64_MAX, .high = -1, .fewest_steps = INT64_MAX};

#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))

static int tally_feature(Span feature, Tally *tally) {
    int kind;
    int64_t count;
    if (read_any_feature(feature, NO_KIND, NULL, &kind, &count)) return MALFORMED;
    if (!kind) {
        tally->gaps++;
        return FINE;
    }
    tally->votes[kind - 1] += count > 0;
    tally->kind = MOST(tally->kind, kind);
    tally->low = LEAST(tally->low, count);
    tally->high = MOST(tally->high, count);
    return FINE;
}

static int tally_record(Span payload, const Names *names, Span *found, Tally *tallies) {
    memset(found, 0, names->count * sizeof(Span));
    int fault = locate(payload, names, true, found);
    for (size_t number = 0; number < names->count && !fault; number++) {
        Tally *tally = &tallies[number];
        int64_t steps = 0;
        if (names->features[number].section != SEQUENCE) {
            fault = tally_feature(found[number], tally);
            continue;
        }
        FOR_FIELDS(found[number], tag, step, {
            if (tag != TAG(1, DELIMITED)) continue;
            if (tally_feature(step, tally)) return MALFORMED;
            steps++;
        })
        tally->fewest_steps = LEAST(tally->fewest_steps, steps);
        tally->most_steps = MOST(tally->most_steps, steps);
    }
    return fault;
}

static PyObject *survey(PyObject *module, PyObject *arguments) {
    Py_buffer data, extents;
    PyObject *features, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "y*y*O!", &data, &extents, &PyTuple_Type, &features))
        return NULL;
    Names names = {0};
    size_t rows = (size_t)extents.len / sizeof(Extent), row = 0, good = 0;
    size_t count = (size_t)PyTuple_Size(features), size = count * sizeof(Tally);
    Span *found = calloc(count + 1, sizeof(Span));
    /* The second half is a draft, so that a malformed record leaves no trace. */
    Tally *tallies = calloc(2 * count + 1, sizeof(Tally));
    if (!found || !tallies) PyErr_NoMemory();
    else if (read_names(features, &names)) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t number = 0; number < count; number++) tallies[number] = NOTHING;
        for (; row < rows; row++) {
            Span record = record_in(&data, extent_at(&extents, row));
            memcpy(tallies + count, tallies, size);
            int fault = record.at ? tally_record(payload_of(record), &names, found, tallies + count)
                                  : FRAME;
            if (fault == NEW_NAME) break;
            if (!fault) memcpy(tallies, tallies + count, size), good++;
        }
        Py_END_ALLOW_THREADS
        result = Py_BuildValue("nny#", row, good, (char *)tallies, size);
    }
    free(found);
    free(tallies);
    free_names(&names);
    PyBuffer_Release(&data);
    PyBuffer_Release(&extents);
    return result;
}
