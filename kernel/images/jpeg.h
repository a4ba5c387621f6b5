/* Decodes windows of JPEGs with libjpeg-turbo's cropping, skipping and scaling, and may resize each
 * as its rows come. jpeg.py documents it, and holds its fallback. */

#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "libjpeg.h"

#include "huffman.h"
#include "resize.h"

/* One file, and what is wanted of it. */
typedef struct {
    Py_buffer data, out;
    Py_ssize_t top, left, height, width, channels; /* the window, in the shrunken image */
    int step;                                      /* by which the image is shrunk */
    int to_end;      /* whether to read and check the codes below the window too */
    int scales;      /* whether `out` takes a view of the window, or the window itself */
    Resizing resizing;
    int done;
} JpegTask;

/* The decoding of one task. */
typedef struct {
    JpegLibrary library;
    Jpeg jpeg;
    JpegErrors errors;
    jmp_buf escape;
    Huffman *huffman;
    unsigned column, first_column, last_column; /* of MCUs: the next, and those of the window */
    uint8_t *lines;                             /* the last few that were decoded */
} JpegJob;

/* A pixel's colour is blended with its neighbours', so this many more are decoded on each side. */
enum { JPEG_MARGIN = 4, JPEG_END = 0xD9 };

static void jpeg_give_up(Jpeg *jpeg) { longjmp(((JpegJob *)jpeg->client_data)->escape, 1); }

/* A negative level is a warning of damage. The others are traces. */
static void jpeg_message(Jpeg *jpeg, int level) {
    if (level < 0) jpeg_give_up(jpeg);
}

static ALWAYS_INLINE int jpeg_mcu(Jpeg *jpeg, int16_t **blocks) {
    JpegJob *job = jpeg->client_data;
    /* There are no blocks for a row that is skipped. */
    int keeps = blocks && job->column >= job->first_column && job->column <= job->last_column;
    if (!(keeps ? huffman_mcu(job->huffman, blocks, 1) : huffman_mcu(job->huffman, NULL, 0)))
        jpeg_give_up(jpeg);
    if (++job->column == jpeg->MCUs_per_row) job->column = 0;
    return 1;
}

static int jpeg_mcu_plain(Jpeg *jpeg, int16_t **blocks) { return jpeg_mcu(jpeg, blocks); }

#if defined(__x86_64__) && defined(__GNUC__)
__attribute__((target("bmi2"))) static int jpeg_mcu_bmi2(Jpeg *jpeg, int16_t **blocks) {
    return jpeg_mcu(jpeg, blocks);
}
#define JPEG_MCU_BEST (__builtin_cpu_supports("bmi2") ? jpeg_mcu_bmi2 : jpeg_mcu_plain)
#else
#define JPEG_MCU_BEST jpeg_mcu_plain
#endif

/* Return where the coded data of a scan ends, or NULL unless the image ends there too. */
static const uint8_t *jpeg_end_of_scan(const uint8_t *at, const uint8_t *end) {
    for (; at + 1 < end && (at = memchr(at, 0xFF, (size_t)(end - 1 - at))); at += 2)
        if (at[1]) return at[1] == JPEG_END ? at : NULL;
    return NULL;
}

/* Start decoding at the top of the window. Return where it starts within a line, in bytes. */
static size_t jpeg_open(JpegJob *job, const JpegTask *task) {
    const JpegLibrary *library = &job->library;
    const uint8_t *data = task->data.buf;
    Jpeg *jpeg = &job->jpeg;
    library->create(jpeg, JPEG_VERSION, sizeof *jpeg);
    library->mem_src(jpeg, data, (unsigned long)task->data.len);
    library->read_header(jpeg, 1);
    const uint8_t *scan = jpeg->src->next_input_byte;
    jpeg->out_color_space = task->channels == 3 ? JPEG_RGB : JPEG_GREY;
    jpeg->scale_num = 1, jpeg->scale_denom = task->step;
    library->start(jpeg); /* This reads all of a file that has several scans. */
    unsigned top = task->top, start = task->left, stop = start + task->width;
    if (stop > jpeg->output_width || top + task->height > jpeg->output_height ||
        jpeg->data_precision != 8 || jpeg->output_components != task->channels)
        jpeg_give_up(jpeg);

    unsigned left = start > JPEG_MARGIN ? start - JPEG_MARGIN : 0;
    unsigned width = (stop + JPEG_MARGIN < jpeg->output_width ? stop + JPEG_MARGIN : jpeg->output_width) - left;
    /* This moves `left` to the start of a block. It refuses a lossless file, which has none. */
    library->crop_scanline(jpeg, &left, &width);
    if (left > start || left + width < stop) jpeg_give_up(jpeg);
    if (!library->has_multiple_scans(jpeg) && !jpeg->restart_interval) {
        /* Decoding stops below the window, but a file that is cut short there must fail too. */
        const uint8_t *end = jpeg_end_of_scan(scan, data + task->data.len);
        if (!end || jpeg->arith_code || !(job->huffman = huffman_new(jpeg, scan, end))) jpeg_give_up(jpeg);
        unsigned across = 8 / task->step * (jpeg->comps_in_scan > 1 ? jpeg->max_h_samp_factor : 1);
        job->first_column = left / across, job->last_column = (left + width - 1) / across;
        jpeg->entropy->decode_mcu = JPEG_MCU_BEST;
    }
    if (top && library->skip_scanlines(jpeg, top) != top) jpeg_give_up(jpeg);
    return (size_t)(start - left) * task->channels;
}

static const uint8_t *jpeg_read_line(JpegJob *job, uint8_t *line) {
    /* libjpeg-turbo writes to an aligned line past the caches, and this one is read at once. */
    line += (8 - (uintptr_t)line) % 16;
    if (job->library.read_scanlines(&job->jpeg, &line, 1) != 1) jpeg_give_up(&job->jpeg);
    return line;
}

/* Read what lies below the window, which ends at the row `bottom`, and tell whether it is sound. */
static int jpeg_read_to_end(JpegJob *job, size_t bottom) {
    size_t rest = job->jpeg.output_height - bottom;
    if (rest > 1) job->library.skip_scanlines(&job->jpeg, (unsigned)rest - 1);
    if (rest) jpeg_read_line(job, job->lines);
    if (job->huffman) return huffman_bytes_read(job->huffman) == job->huffman->size;
    job->library.finish(&job->jpeg);
    return 1;
}

static int jpeg_read(JpegJob *job, JpegTask *task) {
    Resizing *resizing = &task->resizing;
    uint8_t *out = task->out.buf;
    size_t skipped = jpeg_open(job, task), row = 0;
    size_t stride = ((size_t)job->jpeg.output_width * task->channels + 127) / 64 * 64;
    if (task->scales && !resize_open(resizing)) return 0;
    /* Only as many lines are kept as one row of the result draws on, so they stay in the cache. */
    size_t lines = task->scales ? resizing->down.taps : 1;
    if (!(job->lines = malloc(lines * stride))) return 0;
    if (task->scales) {
        skipped += resizing->across.first * task->channels;
        for (size_t made = 0; made < (size_t)resizing->height; made++) {
            for (; row < resizing->down.starts[made] + resizing->down.counts[made]; row++)
                resizing->rows[row] = jpeg_read_line(job, job->lines + row % lines * stride) + skipped;
            resize_row(resizing, made, out);
        }
    } else {
        for (size_t kept = task->width * task->channels; row < (size_t)task->height; row++)
            library_memcpy(out + row * kept, jpeg_read_line(job, job->lines) + skipped, kept);
    }
    if (job->library.has_multiple_scans(&job->jpeg)) return 1;
    /* Restart markers show damage, so a file that has them is always read to its end. */
    return !(task->to_end || job->jpeg.restart_interval) || jpeg_read_to_end(job, task->top + row);
}

static int jpeg_try(JpegJob *job, JpegTask *task) {
    job->jpeg.err = job->library.std_error(&job->errors);
    job->errors.error_exit = jpeg_give_up, job->errors.emit_message = jpeg_message;
    job->jpeg.client_data = job;
    if (setjmp(job->escape)) return 0;
    return jpeg_read(job, task);
}

static void jpeg_run(const void *library, JpegTask *task) {
    JpegJob job = {0};
    memcpy(&job.library, library, sizeof job.library);
    task->done = jpeg_try(&job, task);
    job.library.destroy(&job.jpeg);
    resize_close(&task->resizing);
    free(job.huffman);
    free(job.lines);
}

/* Fill in a task from a `Window` of jpeg.py. After a failure, it holds no buffers. */
static int jpeg_parse(PyObject *given, JpegTask *task) {
    Resizing *resizing = &task->resizing;
    if (!PyArg_ParseTuple(given, "y*ip(nnnnn)p" RESIZE_VIEW "w*", &task->data, &task->step,
                          &task->to_end, &task->top, &task->left, &task->height, &task->width,
                          &task->channels, &task->scales, RESIZE_VIEW_OF(*resizing), &task->out))
        return 0;
    resizing->source_height = task->height, resizing->source_width = task->width;
    resizing->channels = task->channels, resizing->vectors = 1;
    if (task->step > 0 && 8 % task->step == 0 && task->height && task->width &&
        (size_t)(task->top | task->left | task->height | task->width) < 1 << 16 &&
        (task->scales ? resize_fits(resizing, &task->out)
                      : resize_has_shape(&task->out, task->height, task->width, task->channels)))
        return 1;
    PyBuffer_Release(&task->data);
    PyBuffer_Release(&task->out);
    return outcome(0) != NULL;
}

/* Takes the library's functions and a tuple of tasks, and returns whether each was done. */
static PyObject *decode_jpegs(PyObject *module, PyObject *arguments) {
    const char *library;
    Py_ssize_t size, parsed = 0;
    PyObject *given, *results = NULL;
    if (!PyArg_ParseTuple(arguments, "y#O!", &library, &size, &PyTuple_Type, &given)) return NULL;
    if (size != sizeof(JpegLibrary)) return outcome(0);
    Py_ssize_t count = PyTuple_Size(given);
    JpegTask *tasks = PyMem_Calloc((size_t)count + 1, sizeof *tasks);
    if (!tasks) return PyErr_NoMemory();
    while (parsed < count && jpeg_parse(PyTuple_GetItem(given, parsed), tasks + parsed)) parsed++;
    if (parsed == count) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t one = 0; one < count; one++) jpeg_run(library, tasks + one);
        Py_END_ALLOW_THREADS
        results = PyList_New(count);
    }
    for (Py_ssize_t one = 0; one < parsed; one++) {
        if (results) PyList_SetItem(results, one, PyBool_FromLong(tasks[one].done));
        PyBuffer_Release(&tasks[one].data);
        PyBuffer_Release(&tasks[one].out);
    }
    PyMem_Free(tasks);
    return results;
}
