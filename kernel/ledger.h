/* A ledger's update for one batch. steering/ledger/kernel.py documents it, and holds its fallback. */

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    float last, smoothed;
    uint32_t seen, step;
} Entry;

static PyObject *enter(PyObject *module, PyObject *arguments) {
    Py_buffer table, ids, losses;
    unsigned int step;
    double smoothing;
    if (!PyArg_ParseTuple(arguments, "w*y*y*Id", &table, &ids, &losses, &step, &smoothing))
        return NULL;
    Entry *entries = table.buf;
    size_t samples = (size_t)table.len / sizeof(Entry), rows = (size_t)ids.len / sizeof(uint64_t);
    /* A product of two floats is exact in a double, so fusing it with the sum changes nothing. */
    double keep = (float)smoothing, gain = (float)(1 - smoothing);

    int fits = (size_t)losses.len == rows * sizeof(float);
    for (size_t row = 0; fits && row < rows; row++) {
        fits = id_at(ids.buf, row) < samples;
        if (fits) __builtin_prefetch(entries + id_at(ids.buf, row));
    }
    for (size_t row = 0; fits && row < rows; row++) {
        Entry *entry = entries + id_at(ids.buf, row);
        float loss, before = entry->smoothed;
        memcpy(&loss, (const char *)losses.buf + row * sizeof loss, sizeof loss);
        if (isfinite(loss))
            entry->smoothed = isnan(before) ? loss : (float)(keep * before + gain * loss);
        entry->last = loss;
        entry->seen++;
        entry->step = step;
    }
    PyBuffer_Release(&table);
    PyBuffer_Release(&ids);
    PyBuffer_Release(&losses);
    return PyBool_FromLong(fits);
}
