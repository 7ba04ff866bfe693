/* CRC32C, on the processor's instruction where it has one. */
#include "kernel.h"

#if defined(__GNUC__) && defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD(state, word) _mm_crc32_u64(state, word)
#define CRC_BYTE(state, byte) _mm_crc32_u8((uint32_t)(state), byte)
#define CRC_AVAILABLE __builtin_cpu_supports("sse4.2")
#elif defined(__GNUC__) && defined(__aarch64__) && (defined(__ARM_FEATURE_CRC32) || defined(__linux__))
#include <arm_acle.h>
#define CRC_WORD(state, word) __crc32cd((uint32_t)(state), word)
#define CRC_BYTE(state, byte) __crc32cb((uint32_t)(state), byte)
#if defined(__ARM_FEATURE_CRC32)
#define CRC_TARGET
#define CRC_AVAILABLE true
#else
#include <sys/auxv.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_AVAILABLE (getauxval(AT_HWCAP) & (1 << 7))
#endif
#endif

typedef uint32_t (*Update)(uint32_t state, const uint8_t *data, size_t size, const uint8_t *upcoming, uint8_t *copy);

static uint32_t byte_table[8][256]; /* [k][b]: the state after byte b and k zero bytes */

static inline uint64_t load_word(const uint8_t *at) { return (uint64_t)load_int(at, 8); }

static uint32_t update_portable(uint32_t state, const uint8_t *data, size_t size, const uint8_t *upcoming,
                                uint8_t *copy) {
    (void)upcoming;
    if (copy) memcpy(copy, data, size);
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = load_word(data) ^ state;
        state = 0;
        for (int k = 0; k < 8; k++) state ^= byte_table[7 - k][(word >> 8 * k) & 0xff];
    }
    for (; size; data++, size--) state = state >> 8 ^ byte_table[0][(state ^ *data) & 0xff];
    return state;
}

static Update update = update_portable;

#ifdef CRC_AVAILABLE
/* The instruction takes three cycles, but a new one can start in each. So three stripes are summed side
 * by side, and joined with a table that carries a state across one stripe of zeros. */
#define STRIPE 256
static uint32_t stripe_table[4][256];

static inline uint32_t across_stripe(uint64_t state) {
    return stripe_table[0][state & 0xff] ^ stripe_table[1][state >> 8 & 0xff] ^
           stripe_table[2][state >> 16 & 0xff] ^ stripe_table[3][state >> 24 & 0xff];
}

/* Memory is asked for this far ahead of the sum: in the same data while that lasts, then in the upcoming. */
#define LEAD (4 * 3 * STRIPE)

CRC_TARGET static uint32_t update_hardware(uint32_t start, const uint8_t *data, size_t size,
                                           const uint8_t *upcoming, uint8_t *copy) {
    uint64_t state = start;
    uintptr_t next = (uintptr_t)upcoming; /* only ever prefetched, so it may run past its record */
    for (; size >= 3 * STRIPE; data += 3 * STRIPE, size -= 3 * STRIPE) {
        uint64_t second = 0, third = 0;
        uintptr_t ahead = size > LEAD + STRIPE ? (uintptr_t)data + LEAD : (next += 3 * STRIPE) - 3 * STRIPE;
        for (int line = 0; line < STRIPE; line += CACHE_LINE) {
            for (int k = 0; k < 3; k++) PREFETCH((const void *)(ahead + 3 * line + k * CACHE_LINE));
            for (int at = line; at < line + CACHE_LINE; at += 8) {
                state = CRC_WORD(state, load_word(data + at));
                second = CRC_WORD(second, load_word(data + STRIPE + at));
                third = CRC_WORD(third, load_word(data + 2 * STRIPE + at));
            }
            if (copy) memcpy(copy + 3 * line, data + 3 * line, 3 * CACHE_LINE);
        }
        state = across_stripe(across_stripe(state) ^ second) ^ third;
        if (copy) copy += 3 * STRIPE;
    }
    if (copy) memcpy(copy, data, size);
    for (; size >= 8; data += 8, size -= 8) state = CRC_WORD(state, load_word(data));
    for (; size; data++, size--) state = CRC_BYTE(state, *data);
    return (uint32_t)state;
}
#endif

void crc_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int k = 0; k < 8; k++) {
            for (int bit = 0; bit < 8; bit++) state = state >> 1 ^ (state & 1 ? 0x82f63b78u : 0);
            byte_table[k][byte] = state;
        }
    }
#ifdef CRC_AVAILABLE
    if (!CRC_AVAILABLE) return;
    static const uint8_t zeros[STRIPE];
    for (int k = 0; k < 4; k++)
        for (uint32_t byte = 0; byte < 256; byte++)
            stripe_table[k][byte] = update_hardware(byte << 8 * k, zeros, STRIPE, zeros, NULL);
    update = update_hardware;
#endif
}

/* `upcoming` is what the caller reads next: it is fetched from memory while this sum is worked out.
 * The data is copied on the way, if there is a place for it. */
uint32_t crc_extend(uint32_t crc, const uint8_t *data, size_t size, const uint8_t *upcoming, void *copy) {
    return ~update(~crc, data, size, upcoming, copy);
}

PyObject *py_crc32c(PyObject *self, PyObject *args) {
    unsigned int crc;
    const uint8_t *data;
    Py_ssize_t size;
    int portable;
    if (!PyArg_ParseTuple(args, "Iy#p", &crc, &data, &size, &portable)) return NULL;
    return PyLong_FromUnsignedLong((uint32_t)~(portable ? update_portable : update)(~crc, data, size, data, NULL));
}
