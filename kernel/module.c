/* Ladle's one C extension, `ladle._kernel`. Each function has a fallback in Python. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#ifdef __GNUC__
#define ALWAYS_INLINE inline __attribute__((always_inline))
#else
#define ALWAYS_INLINE inline
#define __builtin_prefetch(...) ((void)0)
#endif

/* The second cache can wait for more lines at once than the first: twice the rate, on a Zen core. */
#define PREFETCH_L2(address) __builtin_prefetch(address, 0, 2)

#include "pick.h"

#include "flac.h"
#include "ledger.h"
#include "permute.h"
#include "rows.h"
#include "spans.h"
#include "stretches.h"
#include "tfrecord/records.h"

#include "pack.h"

#include "images/jpeg.h"
#include "images/normalize.h"

static PyMethodDef functions[] = {
    {"enter", enter, METH_VARARGS, NULL},

    {"decode_jpegs", decode_jpegs, METH_VARARGS, NULL},
    {"normalize", normalize, METH_VARARGS, NULL},
    {"resize", resize, METH_VARARGS, NULL},

    {"copy_spans", copy_spans, METH_VARARGS, NULL},
    {"decode_flac", decode_flac, METH_VARARGS, NULL},
    {"permute", permute, METH_VARARGS, NULL},
    {"pick", (PyCFunction)(void (*)(void))pick, METH_FASTCALL, NULL},
    {"put", put_rows, METH_VARARGS, NULL},
    {"shift", shift, METH_VARARGS, NULL},
    {"take", take_rows, METH_VARARGS, NULL},

    {"begin_segments", begin_segments, METH_VARARGS, NULL},
    {"collect_segments", collect_segments, METH_VARARGS, NULL},
    {"best_fit", best_fit, METH_VARARGS, NULL},
    {"row_segments", row_segments, METH_VARARGS, NULL},
    {"write_segments", write_segments, METH_VARARGS, NULL},

    {"begin", begin, METH_VARARGS, NULL},
    {"checksum", checksum_of, METH_VARARGS, NULL},
    {"collect", collect, METH_O, NULL},
    {"find_header", find_header, METH_VARARGS, NULL},
    {"parse", parse, METH_VARARGS, NULL},
    {"scan", scan, METH_VARARGS, NULL},
    {"survey", survey, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__kernel(void) {
    set_up_crc();
    set_up_flac();
    set_up_helper();
    set_up_pack();
    set_up_permute();
    return PyModule_Create(&definition);
}
