/* The Feistel network of docs/internals/order.md. */
#include "kernel.h"

#define ROUNDS 8
#define LANES 32 /* positions mixed side by side, in vectors where the processor has them */

typedef struct {
    uint64_t length, rows, columns, keys[ROUNDS];
} Network;

static inline uint64_t add_hash(uint64_t value, uint64_t other, uint64_t key, uint64_t radix) {
    uint64_t hash = (other ^ key) * 0xbf58476d1ce4e5b9u;
    hash = (hash ^ hash >> 32) * 0x94d049bb133111ebu;
    value += (uint64_t)(uint32_t)(hash >> 32) * (uint32_t)radix >> 32;
    return (int64_t)value >= (int64_t)radix ? value - radix : value;
}

static ALWAYS_INLINE void mix(const Network *network, uint64_t *values, int lanes) {
    uint64_t row[LANES], column[LANES];
    for (int i = 0; i < lanes; i++) {
        row[i] = values[i] / network->columns;
        column[i] = values[i] % network->columns;
    }
    for (int round = 0; round < ROUNDS; round += 2) {
        for (int i = 0; i < lanes; i++) row[i] = add_hash(row[i], column[i], network->keys[round], network->rows);
        for (int i = 0; i < lanes; i++)
            column[i] = add_hash(column[i], row[i], network->keys[round + 1], network->columns);
    }
    for (int i = 0; i < lanes; i++) values[i] = row[i] * network->columns + column[i];
}

static ALWAYS_INLINE void mix_lanes(const Network *network, uint64_t *values, npy_intp count) {
    npy_intp i = 0;
    for (; i + LANES <= count; i += LANES) mix(network, values + i, LANES);
    for (; i < count; i++) mix(network, values + i, 1);
}

#if defined(__GNUC__) && defined(__x86_64__)
#define WIDE_VECTORS
__attribute__((target("avx2"))) static void mix_avx2(const Network *network, uint64_t *values, npy_intp count) {
    mix_lanes(network, values, count);
}

__attribute__((target("avx512dq"))) static void mix_avx512(const Network *network, uint64_t *values, npy_intp count) {
    mix_lanes(network, values, count);
}
#endif

static void mix_all(const Network *network, uint64_t *values, npy_intp count) {
#ifdef WIDE_VECTORS
    if (__builtin_cpu_supports("avx512dq")) mix_avx512(network, values, count);
    else if (__builtin_cpu_supports("avx2")) mix_avx2(network, values, count);
    else
#endif
        mix_lanes(network, values, count);
}

static bool permute(const Network *network, uint64_t *values, npy_intp count) {
    npy_intp i;
    for (i = 0; i < count; i++) {
        if (values[i] >= network->length) { /* a walk from outside the range might never enter it */
            PyErr_SetString(PyExc_IndexError, "position out of range");
            return false;
        }
    }
    mix_all(network, values, count);
    for (i = 0; i < count; i++)
        while (values[i] >= network->length) mix(network, values + i, 1);
    return true;
}

PyObject *py_permute(PyObject *self, PyObject *args) {
    PyObject *words, *positions;
    Network network;
    if (!PyArg_ParseTuple(args, "OO", &words, &positions)) return NULL;
    const void *stated = plain_array(words, NPY_UINT64, 1, 0);
    if (!stated) return NULL;
    if (PyArray_NBYTES((PyArrayObject *)words) != sizeof network)
        return PyErr_Format(PyExc_ValueError, "a network is a length, two radixes and %d keys", ROUNDS);
    memcpy(&network, stated, sizeof network);
    if (!network.columns || (network.rows | network.columns) >> 32 || network.rows * network.columns < network.length)
        return PyErr_Format(PyExc_ValueError, "the radixes do not cover the length");

    if (PyLong_Check(positions)) {
        uint64_t value = (uint64_t)PyLong_AsLongLong(positions);
        return !PyErr_Occurred() && permute(&network, &value, 1) ? PyLong_FromUnsignedLongLong(value) : NULL;
    }
    const void *given = plain_array(positions, NPY_INT64, 1, 0);
    if (!given) return NULL;
    npy_intp count = PyArray_DIM((PyArrayObject *)positions, 0);
    PyObject *result = PyArray_SimpleNew(1, &count, NPY_INT64);
    if (result && !permute(&network, memcpy(PyArray_DATA((PyArrayObject *)result), given, 8 * count), count))
        Py_CLEAR(result);
    return result;
}
