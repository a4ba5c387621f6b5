/* Moves each place by the shift of the run that it is in. `Stretches` in blocks.py documents it. */

#include <stdint.h>
#include <string.h>

static PyObject *shift(PyObject *module, PyObject *arguments) {
    Py_buffer places, cells, ends, shifts;
    int bits;
    if (!PyArg_ParseTuple(arguments, "w*y*iy*y*", &places, &cells, &bits, &ends, &shifts)) return NULL;
    size_t cell_count = (size_t)cells.len / 8, runs = (size_t)ends.len / 8;
    int fits = bits >= 0 && bits < 64 && shifts.len == ends.len;
    for (size_t row = 0; fits && row < (size_t)places.len / 8; row++) {
        uint64_t place = id_at(places.buf, row);
        uint64_t run = place >> bits < cell_count ? id_at(cells.buf, place >> bits) : runs;
        if (run < runs) run += place >= id_at(ends.buf, run);
        if ((fits = run < runs)) place += id_at(shifts.buf, run);
        memcpy((char *)places.buf + 8 * row, &place, 8);
    }
    PyBuffer_Release(&places);
    PyBuffer_Release(&cells);
    PyBuffer_Release(&ends);
    PyBuffer_Release(&shifts);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_IndexError, "A place is in no run.");
}
