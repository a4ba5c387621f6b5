/* CRC32C: by the processor where it can, and by tables otherwise. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel reads numbers as little-endian. Its fallback serves other machines."
#endif

static inline uint32_t load32(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline uint64_t load64(const uint8_t *at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static uint32_t crc_tables[8][256];

static uint32_t crc_by_tables(uint32_t crc, const uint8_t *at, size_t size) {
    for (; size >= 8; at += 8, size -= 8) {
        uint64_t word = load64(at) ^ crc;
        crc = 0;
        for (int byte = 0; byte < 8; byte++) crc ^= crc_tables[7 - byte][word >> 8 * byte & 0xff];
    }
    for (; size; size--) crc = crc_tables[0][(crc ^ *at++) & 0xff] ^ crc >> 8;
    return crc;
}

#if defined(__GNUC__) && defined(__x86_64__)
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#define CRC_WORD(crc, word) __asm__("crc32q %1, %0" : "+r"(crc) : "rm"(word))
#define CRC_BYTE(crc, byte) __asm__("crc32b %b1, %k0" : "+r"(crc) : "r"(byte))
#elif defined(__GNUC__) && defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#ifdef __APPLE__
#define HAS_CRC true
#else
#include <sys/auxv.h>
#define HAS_CRC (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif
#define CRC_WORD(crc, word) \
    __asm__(".arch_extension crc\ncrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word))
#define CRC_BYTE(crc, byte) \
    __asm__(".arch_extension crc\ncrc32cb %w0, %w0, %w1" : "+r"(crc) : "r"(byte))
#endif

#ifdef HAS_CRC
/* An instruction waits three cycles for the one before it, so three lanes are run at once. */
enum { LANE = 64 };
static uint32_t lane_tables[4][256];

/* Return what a CRC becomes after a lane of zeros. */
static inline uint32_t past_lane(uint64_t crc) {
    return lane_tables[0][crc & 0xff] ^ lane_tables[1][crc >> 8 & 0xff] ^
           lane_tables[2][crc >> 16 & 0xff] ^ lane_tables[3][crc >> 24 & 0xff];
}

static uint32_t crc_by_processor(uint32_t start, const uint8_t *at, size_t size) {
    uint64_t crc = start;
    for (; size >= 3 * LANE; at += 3 * LANE, size -= 3 * LANE) {
        uint64_t first = 0, second = 0, third = 0;
        for (int word = 0; word < LANE; word += 8) {
            CRC_WORD(first, load64(at + word));
            CRC_WORD(second, load64(at + LANE + word));
            CRC_WORD(third, load64(at + 2 * LANE + word));
        }
        crc = past_lane(past_lane(past_lane(crc) ^ first) ^ second) ^ third;
    }
    for (; size >= 8; at += 8, size -= 8) CRC_WORD(crc, load64(at));
    for (; size; at++, size--) CRC_BYTE(crc, *at);
    return (uint32_t)crc;
}
#endif

static uint32_t (*crc32c)(uint32_t, const uint8_t *, size_t) = crc_by_tables;

static void set_up_crc(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 64; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78u : 0);
            if (bit % 8 == 7) crc_tables[bit / 8][byte] = crc;
        }
    }
#ifdef HAS_CRC
    static const uint8_t zeros[LANE];
    for (int place = 0; place < 4; place++)
        for (uint32_t byte = 0; byte < 256; byte++)
            lane_tables[place][byte] = crc_by_tables(byte << 8 * place, zeros, LANE);
    if (HAS_CRC) crc32c = crc_by_processor;
#endif
}

/* The form in which a TFRecord file stores a CRC. */
static inline uint32_t masked(uint32_t crc) { return (~crc >> 15 | ~crc << 17) + 0xa282ead8u; }

static inline uint32_t checksum(const uint8_t *at, size_t size) {
    return masked(crc32c(~0u, at, size));
}
