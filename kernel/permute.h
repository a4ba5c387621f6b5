/* The Feistel network of the shuffle. permutation.py documents it, and is its fallback. */

#include <stdint.h>
#include <string.h>

enum { FEISTEL_ROUNDS = 6, FEISTEL_LANES = 128 };

typedef struct {
    uint32_t keys[FEISTEL_ROUNDS], rows, row_width, reciprocal;
    int bits;
} Grid;

static ALWAYS_INLINE uint32_t scramble(uint32_t word, uint32_t key) {
    word = (word ^ key) * 0x9E3779B1u;
    return (word ^ word >> 15) * 0x85EBCA6Bu;
}

/* Where `lanes` is a constant, the compiler turns these loops into vector code. They are kept short,
   so that the processor can overlap their multiplications. A `narrow` grid has few enough rows for
   all the arithmetic to stay within 32 bits. */
static ALWAYS_INLINE void feistel(const Grid grid, const char *from, uint64_t *ids, int lanes,
                                  int narrow) {
    uint32_t row[FEISTEL_LANES], column[FEISTEL_LANES], noise[FEISTEL_LANES];
    for (int lane = 0; lane < lanes; lane++) {
        row[lane] = (uint32_t)(id_at(from, lane) >> grid.bits);
        column[lane] = (uint32_t)id_at(from, lane) & ((1u << grid.bits) - 1);
    }
    for (int turn = 0; turn < FEISTEL_ROUNDS; turn += 2) {
        for (int lane = 0; lane < lanes; lane++) noise[lane] = scramble(column[lane], grid.keys[turn]);
        for (int lane = 0; lane < lanes; lane++) {
            /* Division has no vector form. This quotient is right, or too low by up to two. */
            uint32_t quotient = narrow ? (noise[lane] >> 16) * grid.reciprocal >> 16
                                       : (uint32_t)((uint64_t)noise[lane] * grid.reciprocal >> 32);
            uint32_t rest = noise[lane] - quotient * grid.row_width;
            quotient += (rest >= grid.row_width) + (narrow && rest >= 2 * grid.row_width);
            uint32_t moved = row[lane] + quotient, wrapped = moved - grid.rows;
            row[lane] = wrapped < moved ? wrapped : moved;
        }
        for (int lane = 0; lane < lanes; lane++)
            column[lane] ^= scramble(row[lane], grid.keys[turn + 1]) >> (32 - grid.bits);
    }
    for (int lane = 0; lane < lanes; lane++)
        ids[lane] = (uint64_t)row[lane] << grid.bits | column[lane];
}

static ALWAYS_INLINE int permute_ids(Grid grid, uint64_t n, const char *from, uint64_t *ids,
                                     size_t count) {
    for (size_t lanes; count; count -= lanes, from += lanes * sizeof *ids, ids += lanes) {
        uint64_t outside = 0;
        lanes = count < FEISTEL_LANES ? count : FEISTEL_LANES;
        /* The cycle of a position outside might never come inside. */
        for (size_t lane = 0; lane < lanes; lane++)
            outside |= id_at(from, lane) | (n - 1 - id_at(from, lane));
        if (outside >> 63) return 0;
        if (lanes < FEISTEL_LANES) feistel(grid, from, ids, (int)lanes, 0);
        else if (grid.rows <= 1 << 15) feistel(grid, from, ids, FEISTEL_LANES, 1);
        else feistel(grid, from, ids, FEISTEL_LANES, 0);
        for (size_t lane = 0; lane < lanes; lane++) outside |= n - 1 - ids[lane];
        for (size_t lane = 0; outside >> 63 && lane < lanes; lane++)
            while (ids[lane] >= n) feistel(grid, (const char *)(ids + lane), ids + lane, 1, 0);
    }
    return 1;
}

static int permute_plain(Grid grid, uint64_t n, const char *from, uint64_t *to, size_t count) {
    return permute_ids(grid, n, from, to, count);
}

static int (*permute_best)(Grid, uint64_t, const char *, uint64_t *, size_t) = permute_plain;

#if defined(__GNUC__) && defined(__x86_64__)
__attribute__((target("avx2"))) static int permute_avx2(Grid grid, uint64_t n, const char *from,
                                                        uint64_t *to, size_t count) {
    return permute_ids(grid, n, from, to, count);
}

static void set_up_permute(void) {
    if (__builtin_cpu_supports("avx2")) permute_best = permute_avx2;
}
#else
static void set_up_permute(void) {}
#endif

static PyObject *permute(PyObject *module, PyObject *arguments) {
    Py_buffer from, to;
    unsigned long long n;
    Grid grid;
    uint32_t *keys = grid.keys;
    if (!PyArg_ParseTuple(arguments, "y*w*K(IIIIII)", &from, &to, &n, keys, keys + 1, keys + 2,
                          keys + 3, keys + 4, keys + 5))
        return NULL;
    int fits = from.len == to.len && !((uintptr_t)to.buf % sizeof(uint64_t)) &&
               n >= 16 && n <= 1ull << 62, length = 0;
    if (fits) {
        while ((n - 1) >> length) length++;
        grid.bits = length / 2;
        grid.rows = (uint32_t)(((n - 1) >> grid.bits) + 1);
        grid.row_width = (uint32_t)(((1ull << 32) - 1) / grid.rows + 1);
        grid.reciprocal = (uint32_t)((1ull << 32) / grid.row_width);
        Py_BEGIN_ALLOW_THREADS
        fits = permute_best(grid, n, from.buf, to.buf, (size_t)from.len / sizeof(uint64_t));
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&from);
    PyBuffer_Release(&to);
    return PyBool_FromLong(fits);
}
