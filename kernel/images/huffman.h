/* Decodes the Huffman codes of a JPEG that has one scan and no restart markers.
 *
 * Codes have no fixed length, so all those above and beside a crop must be read too, and that is
 * most of what libjpeg-turbo spends on one. This takes the place of its `decode_mcu`. It has the
 * whole scan at hand, so it can refill its bits without a branch, and it mostly reads two
 * coefficients with one look-up. It gives up on any irregular code, and libjpeg-turbo then judges
 * the file. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { HUFFMAN_BITS = 11, HUFFMAN_ENTRIES = 1 << HUFFMAN_BITS };
/* Steps that pass the end of any block: its proper end, and a code that is too long for a table. */
enum { HUFFMAN_END = 64, HUFFMAN_LONG = 65 };
/* Zeros after a scan. They outlast an MCU, of at most 10 blocks of 64 symbols of 31 bits. */
enum { HUFFMAN_PADDING = 2560 };

typedef struct {
    uint16_t symbols[HUFFMAN_ENTRIES]; /* by the next bits: length << 8 | symbol, or 0 if longer */
    uint32_t limits[17];               /* by length: the first code after those of that length */
    int32_t offsets[17];               /* by length: from a code to its place among the symbols */
    const JpegCodes *codes;
} HuffmanTable;

/* Two coefficients, of which the first lies wholly within the bits that were looked up. Steps count
 * from the coefficient before both. Where there is only one, the first is a zero in its place. */
typedef struct {
    uint8_t bits, first_step, step;
    int16_t first;
    uint16_t mask; /* picks the second's value from the end of `bits` */
} HuffmanPair;

typedef struct {
    const uint8_t *next;
    uint64_t bits;  /* the next ones, from the top */
    unsigned count; /* how many of them lie before `next` */
} BitReader;

typedef struct {
    const HuffmanTable *dc, *ac;
    const HuffmanPair *pairs;
    unsigned *last_dc;
} HuffmanBlock;

typedef struct {
    BitReader reader;
    size_t size;
    int blocks; /* in an MCU */
    HuffmanBlock of_block[JPEG_MOST_BLOCKS];
    unsigned last_dc[4];
    HuffmanTable dc[JPEG_TABLES], ac[JPEG_TABLES];
    HuffmanPair pairs[JPEG_TABLES][HUFFMAN_ENTRIES];
    uint8_t scan[]; /* without the zero that follows each 0xFF in a file */
} Huffman;

static const uint8_t ZIGZAG[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

/* A value whose first bit is 0 is negative. */
static ALWAYS_INLINE int huffman_value(unsigned bits, unsigned mask) {
    bits &= mask;
    return (int)(bits - (mask & -(unsigned)(2 * bits <= mask)));
}

static ALWAYS_INLINE unsigned huffman_step(unsigned symbol) {
    return symbol & 15 || symbol == 0xF0 ? (symbol >> 4 & 15) + 1 : HUFFMAN_END;
}

static int huffman_build(HuffmanTable *table, const JpegCodes *codes) {
    if (!codes) return 0;
    table->codes = codes;
    memset(table->symbols, 0, sizeof table->symbols);
    uint32_t code = 0, place = 0;
    for (unsigned length = 1; length <= 16; length++, code <<= 1) {
        unsigned count = codes->counts[length];
        if (code + count > 1u << length || place + count > 256) return 0;
        table->offsets[length] = (int32_t)place - (int32_t)code;
        for (unsigned one = 0; length <= HUFFMAN_BITS && one < count; one++) {
            unsigned spare = HUFFMAN_BITS - length;
            uint16_t *entries = table->symbols + ((code + one) << spare);
            uint16_t entry = (uint16_t)(length << 8 | codes->symbols[place + one]);
            for (size_t at = 0; at < (size_t)1 << spare; at++) entries[at] = entry;
        }
        table->limits[length] = code += count;
        place += count;
    }
    return 1;
}

static void huffman_pair_up(HuffmanPair *pairs, const HuffmanTable *table) {
    for (unsigned index = 0; index < HUFFMAN_ENTRIES; index++) {
        unsigned entry = table->symbols[index], mask = (1u << (entry & 15)) - 1;
        unsigned bits = (entry >> 8) + (entry & 15);
        unsigned step = entry ? huffman_step(entry & 255) : HUFFMAN_LONG;
        pairs[index] = (HuffmanPair){bits, step < HUFFMAN_END ? step : 1, step, 0, mask};
        if (step >= HUFFMAN_END || bits >= HUFFMAN_BITS) continue;
        unsigned second = table->symbols[(index << bits) % HUFFMAN_ENTRIES];
        if (!second || bits + (second >> 8) > HUFFMAN_BITS) continue;
        unsigned further = huffman_step(second & 255);
        pairs[index] = (HuffmanPair){bits + (second >> 8) + (second & 15), step,
                                     further == HUFFMAN_END ? HUFFMAN_END : step + further,
                                     huffman_value(index >> (HUFFMAN_BITS - bits), mask),
                                     (1u << (second & 15)) - 1};
    }
}

/* Afterwards there are at least 56 bits. */
static ALWAYS_INLINE void bits_refill(BitReader *reader) {
    const uint8_t *at = reader->next;
    uint64_t word = (uint64_t)at[0] << 56 | (uint64_t)at[1] << 48 | (uint64_t)at[2] << 40 |
                    (uint64_t)at[3] << 32 | (uint64_t)at[4] << 24 | (uint64_t)at[5] << 16 |
                    (uint64_t)at[6] << 8 | at[7];
    reader->bits |= word >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

/* Take 1 to 31 bits. So after a refill and a take, enough are left for any code. */
static ALWAYS_INLINE unsigned bits_take(BitReader *reader, unsigned count) {
    unsigned taken = (unsigned)(reader->bits >> (-count & 63));
    reader->bits <<= count & 63;
    reader->count -= count;
    return taken;
}

/* Read one symbol and its value. Return the symbol, or -1 if no code fits. */
static ALWAYS_INLINE int huffman_symbol(BitReader *reader, const HuffmanTable *table, int *value) {
    unsigned entry = table->symbols[reader->bits >> (64 - HUFFMAN_BITS)];
    for (unsigned length = HUFFMAN_BITS + 1; !entry; length++) {
        if (length > 16) return -1;
        uint32_t code = (uint32_t)(reader->bits >> (64 - length));
        if (code < table->limits[length])
            entry = length << 8 | table->codes->symbols[(code + table->offsets[length]) & 255];
    }
    bits_refill(reader);
    *value = huffman_value(bits_take(reader, (entry >> 8) + (entry & 15)), (1u << (entry & 15)) - 1);
    return entry & 255;
}

static ALWAYS_INLINE HuffmanPair huffman_peek(const BitReader *reader, const HuffmanPair *pairs) {
    return pairs[reader->bits >> (64 - HUFFMAN_BITS)];
}

/* Write the 63 coefficients after the first into a block of zeros, or only pass over them. */
static ALWAYS_INLINE int huffman_block(BitReader *reader, const HuffmanTable *table,
                                       const HuffmanPair *pairs, int16_t *block, int keeps) {
    HuffmanPair pair = huffman_peek(reader, pairs);
    for (size_t place = 0;;) {
        size_t first = place + pair.first_step, last = place + pair.step;
        if (last < 63) {
            bits_refill(reader);
            int early = pair.first, late = huffman_value(bits_take(reader, pair.bits), pair.mask);
            /* Before the writes: on many virtual machines, no read may overtake a write. */
            pair = huffman_peek(reader, pairs);
            size_t early_at = ZIGZAG[first], late_at = ZIGZAG[place = last];
            if (keeps) block[early_at] = (int16_t)early, block[late_at] = (int16_t)late;
        } else if (pair.step == HUFFMAN_END && first < 63) {
            bits_refill(reader);
            bits_take(reader, pair.bits);
            if (keeps) block[ZIGZAG[first]] = pair.first;
            return 1;
        } else {
            int value, symbol = huffman_symbol(reader, table, &value);
            if (symbol < 0) return 0;
            unsigned step = huffman_step((unsigned)symbol);
            if (step == HUFFMAN_END) return 1;
            if ((place += step) > 63) return 0;
            pair = huffman_peek(reader, pairs);
            if (keeps) block[ZIGZAG[place]] = (int16_t)value;
            if (place == 63) return 1;
        }
    }
}

static ALWAYS_INLINE size_t huffman_bytes_read(const Huffman *huffman) {
    return (size_t)(huffman->reader.next - huffman->scan) - huffman->reader.count / 8;
}

/* Decode the next MCU into `blocks`, or only pass over it. */
static ALWAYS_INLINE int huffman_mcu(Huffman *huffman, int16_t **blocks, int keeps) {
    BitReader reader = huffman->reader;
    for (int number = 0; number < huffman->blocks; number++) {
        HuffmanBlock own = huffman->of_block[number];
        int16_t *block = keeps ? blocks[number] : NULL;
        int change;
        if (huffman_symbol(&reader, own.dc, &change) < 0) return 0;
        if (!huffman_block(&reader, own.ac, own.pairs, block, keeps)) return 0;
        *own.last_dc += (unsigned)change;
        if (keeps) block[0] = (int16_t)*own.last_dc;
    }
    huffman->reader = reader;
    return huffman_bytes_read(huffman) <= huffman->size;
}

/* Return a decoder for the scan from `at` to `end`, in which a 0 follows each 0xFF, or NULL. */
static Huffman *huffman_new(const Jpeg *jpeg, const uint8_t *at, const uint8_t *end) {
    Huffman *huffman = malloc(sizeof *huffman + (size_t)(end - at) + HUFFMAN_PADDING);
    if (!huffman) return NULL;
    unsigned built_dc = 0, built_ac = 0;
    huffman->blocks = jpeg->blocks_in_MCU;
    for (int number = 0; number < huffman->blocks; number++) {
        int member = jpeg->MCU_membership[number];
        unsigned dc = jpeg->cur_comp_info[member]->dc_tbl_no;
        unsigned ac = jpeg->cur_comp_info[member]->ac_tbl_no;
        if (dc >= JPEG_TABLES || ac >= JPEG_TABLES ||
            !(built_dc >> dc & 1 || huffman_build(&huffman->dc[dc], jpeg->dc_huff_tbl_ptrs[dc])) ||
            !(built_ac >> ac & 1 || huffman_build(&huffman->ac[ac], jpeg->ac_huff_tbl_ptrs[ac]))) {
            free(huffman);
            return NULL;
        }
        if (!(built_ac >> ac & 1)) huffman_pair_up(huffman->pairs[ac], &huffman->ac[ac]);
        built_dc |= 1u << dc, built_ac |= 1u << ac;
        huffman->of_block[number] = (HuffmanBlock){&huffman->dc[dc], &huffman->ac[ac],
                                                   huffman->pairs[ac], &huffman->last_dc[member]};
    }
    uint8_t *to = huffman->scan;
    while (at < end) {
        const uint8_t *mark = memchr(at, 0xFF, (size_t)(end - at));
        size_t length = (size_t)((mark ? mark + 1 : end) - at);
        library_memcpy(to, at, length);
        to += length, at += length + 1;
    }
    memset(to, 0, HUFFMAN_PADDING);
    memset(huffman->last_dc, 0, sizeof huffman->last_dc);
    huffman->size = (size_t)(to - huffman->scan);
    huffman->reader = (BitReader){huffman->scan, 0, 0};
    bits_refill(&huffman->reader);
    return huffman;
}
