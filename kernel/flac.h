/* Decodes a whole, sound FLAC file (RFC 9639) to float32. audio/flac.py documents it.

   libsndfile takes as long to copy FLAC's samples as to decode them. This gives the same values,
   and declines any file that is damaged or unusual, for libsndfile to judge. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __GNUC__

enum { FLAC_ORDER = 32, FLAC_PEEKED = 57 };
enum { FLAC_LEFT_SIDE = 8, FLAC_SIDE_RIGHT, FLAC_MID_SIDE };

/* Reads bits, the highest first. Those past the end are 0. */
typedef struct {
    const uint8_t *bytes;
    uint64_t size, place; /* in bytes; in bits */
} FlacBits;

typedef struct {
    uint64_t frames;
    unsigned channels, depth, longest_block;
} FlacStream;

static uint16_t flac_crc_tables[8][256];

static unsigned flac_crc(const uint8_t *at, size_t size) {
    unsigned crc = 0;
    for (; size >= 8; at += 8, size -= 8) {
        unsigned next = flac_crc_tables[7][at[0] ^ crc >> 8] ^ flac_crc_tables[6][at[1] ^ (crc & 255)];
        for (int byte = 2; byte < 8; byte++) next ^= flac_crc_tables[7 - byte][at[byte]];
        crc = next;
    }
    for (; size; size--) crc = flac_crc_tables[0][*at++ ^ crc >> 8] ^ (crc << 8 & 0xffff);
    return crc;
}

/* Return a word that begins with at least the next FLAC_PEEKED bits, and ends in zeros. */
static ALWAYS_INLINE uint64_t flac_peek(const FlacBits *bits) {
    uint64_t byte = bits->place >> 3, word = 0;
    if (__builtin_expect(byte + 8 <= bits->size, 1))
        memcpy(&word, bits->bytes + byte, 8);
    else
        for (uint64_t at = byte; at < bits->size; at++) word |= (uint64_t)bits->bytes[at] << 8 * (at - byte);
    return __builtin_bswap64(word) << (bits->place & 7);
}

static ALWAYS_INLINE uint64_t flac_unsigned(FlacBits *bits, unsigned count) {
    uint64_t value = flac_peek(bits) >> 1 >> (63 - count);
    bits->place += count;
    return value;
}

static ALWAYS_INLINE int32_t flac_signed(FlacBits *bits, unsigned count) {
    int64_t value = count ? (int64_t)flac_peek(bits) >> (64 - count) : 0;
    bits->place += count;
    return (int32_t)value;
}

static ALWAYS_INLINE bool flac_overran(const FlacBits *bits) { return bits->place > 8 * bits->size; }

/* Count the zeros before the next one. */
static ALWAYS_INLINE uint64_t flac_unary(FlacBits *bits) {
    uint64_t start = bits->place, word;
    while (!(word = flac_peek(bits)) && !flac_overran(bits)) bits->place += FLAC_PEEKED;
    bits->place += __builtin_clzll(word | 1) + 1;
    return bits->place - start - 1;
}

static ALWAYS_INLINE int32_t flac_unfolded(uint32_t value) { return (int32_t)(value >> 1 ^ -(value & 1)); }

static ALWAYS_INLINE void flac_rice(FlacBits *bits, unsigned low, int32_t *out, const int32_t *end) {
    /* A word nearly always holds this many codes, so the loop over them is predictable. */
    const ptrdiff_t usual = FLAC_PEEKED / (low + 4);
    while (out < end) {
        const int32_t *stop = end - out > usual ? out + usual : end;
        uint64_t word = flac_peek(bits) | 1; /* never 0, as `used` stays below 64 */
        unsigned used = 0;
        for (; out < stop; out++) {
            unsigned high = __builtin_clzll(word), length = high + low + 1;
            if (used + length > FLAC_PEEKED) break;
            /* The code, read as a number, is its low bits after a one. */
            *out = flac_unfolded((uint32_t)(word >> (64 - length)) + ((high - 1) << low));
            word <<= length;
            used += length;
        }
        bits->place += used;
        if (!used) {
            uint32_t high = (uint32_t)flac_unary(bits);
            *out++ = flac_unfolded(high << low | (uint32_t)flac_unsigned(bits, low));
        }
    }
}

/* Read the residuals of a block, which follow its first `order` samples. */
static ALWAYS_INLINE bool flac_residuals(FlacBits *bits, int32_t *block, unsigned size, unsigned order) {
    unsigned method = flac_unsigned(bits, 2), halvings = flac_unsigned(bits, 4), each = size >> halvings;
    if (method > 1 || each << halvings != size || each < order) return false;
    for (unsigned start = order, stop = each; stop <= size; start = stop, stop += each) {
        unsigned low = flac_unsigned(bits, 4 + method);
        if (low != (16u << method) - 1) {
            flac_rice(bits, low, block + start, block + stop);
        } else {
            unsigned width = flac_unsigned(bits, 5);
            for (unsigned at = start; at < stop; at++) block[at] = flac_signed(bits, width);
        }
    }
    return true;
}

static ALWAYS_INLINE void flac_predict(int32_t *block, unsigned size, const int64_t *__restrict weights,
                                       int order, unsigned shift) {
    int64_t last = block[order - 1];
    for (int32_t *at = block + order; at < block + size; at++) {
        int64_t sum = 0;
        for (int back = order; back > 1; back--) sum += weights[back - 1] * at[-back];
        /* Keeps the compiler from adding the newest sample first, for which all would wait. */
        __asm__("" : "+r"(sum));
        last = *at = (int32_t)(uint32_t)(*at + ((sum + weights[0] * last) >> shift));
    }
}

/* Read one channel of a block. */
static ALWAYS_INLINE bool flac_subframe(FlacBits *bits, int32_t *block, unsigned size, unsigned depth) {
    static const int64_t fixed[5][4] = {{0}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
    unsigned kind = flac_unsigned(bits, 7);
    uint64_t wasted = flac_unsigned(bits, 1) ? flac_unary(bits) + 1 : 0;
    if (wasted >= depth) return false;
    depth -= (unsigned)wasted;
    if (kind == 0) {
        int32_t constant = flac_signed(bits, depth);
        for (unsigned at = 0; at < size; at++) block[at] = constant;
    } else if (kind == 1) {
        for (unsigned at = 0; at < size; at++) block[at] = flac_signed(bits, depth);
    } else {
        bool is_fixed = kind >= 8 && kind <= 12;
        unsigned order = is_fixed ? kind - 8 : kind - 31, shift = 0;
        if (!(is_fixed || (kind >= 32 && kind < 64)) || order > size) return false;
        for (unsigned at = 0; at < order; at++) block[at] = flac_signed(bits, depth);
        int64_t weights[FLAC_ORDER];
        if (is_fixed) {
            memcpy(weights, fixed[order], sizeof fixed[order]);
        } else {
            unsigned precision = flac_unsigned(bits, 4) + 1;
            shift = flac_unsigned(bits, 5);
            if (precision > 15 || shift > 15) return false;
            for (unsigned at = 0; at < order; at++) weights[at] = flac_signed(bits, precision);
        }
        if (!flac_residuals(bits, block, size, order)) return false;
        /* The loop is unrolled for the orders that encoders use. */
#define FLAC_UNROLLED(known) case known: flac_predict(block, size, weights, known, shift); break;
        switch (order) {
            case 0: break;
            FLAC_UNROLLED(1) FLAC_UNROLLED(2) FLAC_UNROLLED(3) FLAC_UNROLLED(4)
            FLAC_UNROLLED(5) FLAC_UNROLLED(6) FLAC_UNROLLED(7) FLAC_UNROLLED(8)
            FLAC_UNROLLED(9) FLAC_UNROLLED(10) FLAC_UNROLLED(11) FLAC_UNROLLED(12)
            default: flac_predict(block, size, weights, (int)order, shift);
        }
    }
    for (unsigned at = 0; wasted && at < size; at++) block[at] = (int32_t)((uint32_t)block[at] << wasted);
    return true;
}

/* Read a block's header. Return its frames, or 0 unless it is block `number`, at frame `done`. */
static unsigned flac_block_header(FlacBits *bits, FlacStream stream, uint64_t number, uint64_t done,
                                  unsigned *layout) {
    static const unsigned depths[8] = {0, 8, 12, 1, 16, 20, 24, 32};
    if (flac_unsigned(bits, 15) != 0x7ffc) return 0;
    bool counts_frames = flac_unsigned(bits, 1);
    unsigned size_code = flac_unsigned(bits, 4), rate_code = flac_unsigned(bits, 4);
    *layout = flac_unsigned(bits, 4);
    unsigned depth = depths[flac_unsigned(bits, 3)];
    if (flac_unsigned(bits, 1) || !size_code || rate_code == 15 || *layout > FLAC_MID_SIDE) return 0;
    if ((depth && depth != stream.depth) || (*layout < 8 ? *layout + 1 : 2) != stream.channels) return 0;
    /* Its place is spelled as in UTF-8. */
    unsigned length = __builtin_clzll(~flac_peek(bits) | 1);
    if (length == 1 || length > 7) return 0;
    uint64_t place = flac_unsigned(bits, 8) & 0x7fu >> length;
    for (; length > 1; length--) place = place << 6 | (flac_unsigned(bits, 8) & 63);
    unsigned size = size_code == 1  ? 192
                    : size_code < 6 ? 144u << size_code
                    : size_code < 8 ? flac_unsigned(bits, 8 * (size_code - 5)) + 1
                                    : 1u << size_code;
    /* The rate, and the header's own checksum, which that of the block covers. */
    bits->place += (rate_code == 12 ? 8 : rate_code > 12 ? 16 : 0) + 8;
    return place == (counts_frames ? done : number) ? size : 0;
}

/* Turn a pair that is stored as a difference into left and right. */
static void flac_unmix(int32_t *__restrict first, int32_t *__restrict second, unsigned size, unsigned layout) {
    for (unsigned at = 0; at < size; at++) {
        uint32_t one = first[at], other = second[at];
        if (layout == FLAC_LEFT_SIDE) {
            second[at] = (int32_t)(one - other);
        } else if (layout == FLAC_SIDE_RIGHT) {
            first[at] = (int32_t)(one + other);
        } else {
            uint32_t sum = one << 1 | (other & 1);
            first[at] = (int32_t)(sum + other) >> 1;
            second[at] = (int32_t)(sum - other) >> 1;
        }
    }
}

/* Write one channel as float32, and tell whether all its samples fit the depth. */
static ALWAYS_INLINE bool flac_scale(const int32_t *__restrict block, unsigned size, unsigned depth,
                                     float *__restrict out, size_t step) {
    const uint32_t half = 1u << (depth - 1);
    const float scale = 1.0f / (float)half;
    uint32_t seen = 0;
    for (size_t at = 0; at < size; at++) {
        seen |= (uint32_t)block[at] + half;
        out[at * step] = (float)block[at] * scale;
    }
    return seen >> depth == 0;
}

static ALWAYS_INLINE bool flac_blocks(FlacBits given, FlacStream stream, int32_t *scratch, float *out) {
    for (uint64_t number = 0, done = 0; done < stream.frames; number++) {
        uint64_t start = given.place / 8;
        unsigned layout, size = flac_block_header(&given, stream, number, done, &layout);
        if (!size || size > stream.longest_block || size > stream.frames - done) return false;
        /* A copy whose address is not passed on can stay in registers. */
        FlacBits bits = given;
        for (unsigned channel = 0; channel < stream.channels; channel++) {
            bool is_side = layout >= FLAC_LEFT_SIDE && channel == (layout != FLAC_SIDE_RIGHT);
            if (!flac_subframe(&bits, scratch + channel * size, size, stream.depth + is_side)) return false;
        }
        given.place = (bits.place + 7) / 8 * 8 + 16;
        if (flac_overran(&given) || flac_crc(given.bytes + start, given.place / 8 - start)) return false;
        if (layout >= FLAC_LEFT_SIDE) flac_unmix(scratch, scratch + size, size, layout);
        for (unsigned channel = 0; channel < stream.channels; channel++) {
            const int32_t *block = scratch + channel * size;
            float *first = out + done * stream.channels + channel;
            if (!(stream.channels == 1 ? flac_scale(block, size, stream.depth, first, 1)
                                       : flac_scale(block, size, stream.depth, first, stream.channels)))
                return false;
        }
        done += size;
    }
    return given.place == 8 * given.size;
}

static bool flac_blocks_plain(FlacBits bits, FlacStream stream, int32_t *scratch, float *out) {
    return flac_blocks(bits, stream, scratch, out);
}

static bool (*flac_blocks_best)(FlacBits, FlacStream, int32_t *, float *) = flac_blocks_plain;

#ifdef __x86_64__
__attribute__((target("bmi2,lzcnt"))) static bool flac_blocks_bmi2(FlacBits bits, FlacStream stream,
                                                                    int32_t *scratch, float *out) {
    return flac_blocks(bits, stream, scratch, out);
}
#endif

static void set_up_flac(void) {
    for (unsigned byte = 0; byte < 256; byte++) {
        unsigned crc = byte << 8;
        for (int bit = 0; bit < 64; bit++) {
            crc = (crc << 1 ^ (crc & 0x8000 ? 0x8005 : 0)) & 0xffff;
            if (bit % 8 == 7) flac_crc_tables[bit / 8][byte] = (uint16_t)crc;
        }
    }
#ifdef __x86_64__
    /* Every processor with BMI2 has LZCNT. */
    if (__builtin_cpu_supports("bmi2")) flac_blocks_best = flac_blocks_bmi2;
#endif
}

static bool flac_file(const uint8_t *bytes, uint64_t size, float *out, uint64_t values) {
    /* After the magic and the header of the first block of metadata, and the shortest block. */
    FlacBits bits = {bytes, size, 8 * 10};
    FlacStream stream = {.longest_block = flac_unsigned(&bits, 16)};
    bits.place += 24 + 24 + 20;
    stream.channels = flac_unsigned(&bits, 3) + 1;
    stream.depth = flac_unsigned(&bits, 5) + 1;
    stream.frames = values / stream.channels;
    if (values % stream.channels || stream.depth % 8 || stream.depth > 24) return false;
    bits.place = 8 * 4;
    for (bool is_last = false; !is_last;) {
        is_last = flac_unsigned(&bits, 8) >> 7;
        uint64_t length = flac_unsigned(&bits, 24);
        bits.place += 8 * length;
        if (flac_overran(&bits)) return false;
    }
    int32_t *scratch = malloc((stream.longest_block + 1) * stream.channels * sizeof *scratch);
    bool decoded = scratch && flac_blocks_best(bits, stream, scratch, out);
    free(scratch);
    return decoded;
}

#else

static void set_up_flac(void) {}

static bool flac_file(const uint8_t *bytes, uint64_t size, float *out, uint64_t values) { return false; }

#endif

static PyObject *decode_flac(PyObject *module, PyObject *arguments) {
    Py_buffer file, out;
    if (!PyArg_ParseTuple(arguments, "y*w*", &file, &out)) return NULL;
    bool decoded = false;
    Py_BEGIN_ALLOW_THREADS
    if ((uintptr_t)out.buf % sizeof(float) == 0)
        decoded = flac_file(file.buf, (uint64_t)file.len, out.buf, (uint64_t)out.len / sizeof(float));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&file);
    PyBuffer_Release(&out);
    return PyBool_FromLong(decoded);
}
