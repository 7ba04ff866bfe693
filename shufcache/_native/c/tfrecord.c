/* TFRecord frames, and the tf.train.Example in them. This stops at anything unusual, and leaves it to Python. */
#include "kernel.h"

#define MAX_FEATURES 4096

/* Every field of an Example that protobuf writes is of one kind: a tag, a length, and so many bytes. */
static bool read_field(Bytes *input, int number, Bytes *field) {
    Bytes tag;
    if (!read_bytes(input, 1, &tag) || *tag.at != (number << 3 | 2) || !read_blob(input, field)) return false;
    return field->at - tag.end <= 5; /* protobuf accepts no longer encoding of a length */
}

/* The one field of a message, which may be left out if it is empty. */
static bool read_only_field(Bytes message, int number, Bytes *field) {
    *field = message;
    return !remaining(message) || (read_field(&message, number, field) && !remaining(message));
}

/* The functions below give NULL with no error to give up. */

static PyObject *bytes_list(Bytes input) {
    PyObject *list = PyList_New(0);
    while (list && remaining(input)) {
        Bytes data;
        PyObject *item = NULL;
        if (read_field(&input, 1, &data)) item = PyBytes_FromStringAndSize((char *)data.at, remaining(data));
        if (!item || PyList_Append(list, item)) Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

static PyObject *float_list(Bytes packed) {
    npy_intp count = remaining(packed) / 4;
    PyObject *array = remaining(packed) % 4 ? NULL : PyArray_SimpleNew(1, &count, NPY_FLOAT32);
    if (array) memcpy(PyArray_DATA((PyArrayObject *)array), packed.at, remaining(packed));
    return array;
}

static PyObject *int64_list(Bytes packed) {
    if (remaining(packed) && packed.end[-1] >= 0x80) return NULL; /* so that no number runs past the end */
    npy_intp count = 0;
    for (const uint8_t *at = packed.at; at < packed.end; at++) count += *at < 0x80;
    PyObject *array = PyArray_SimpleNew(1, &count, NPY_INT64);
    uint64_t *values = array ? PyArray_DATA((PyArrayObject *)array) : NULL;
    for (npy_intp i = 0; array && i < count; i++) {
        uint64_t value = 0;
        int shift = 0;
        for (; *packed.at >= 0x80 && shift < 63; shift += 7) value |= (uint64_t)(*packed.at++ & 0x7f) << shift;
        if (shift == 63 && *packed.at > 1) Py_CLEAR(array);
        else values[i] = value | (uint64_t)*packed.at++ << shift;
    }
    return array;
}

static PyObject *feature_values(Bytes feature) {
    enum { BYTES_LIST = 1, FLOAT_LIST, INT64_LIST };
    Bytes list, packed;
    int kind = remaining(feature) ? *feature.at >> 3 : BYTES_LIST;
    if (kind < BYTES_LIST || kind > INT64_LIST || !read_only_field(feature, kind, &list)) return NULL;
    if (kind == BYTES_LIST) return bytes_list(list);
    if (!read_only_field(list, 1, &packed)) return NULL;
    return kind == FLOAT_LIST ? float_list(packed) : int64_list(packed);
}

typedef struct {
    Bytes name, feature;
} Entry;

/* UTF-8 sorts by its bytes as Python sorts the text. */
static int by_name(const void *first, const void *second) {
    Bytes a = ((const Entry *)first)->name, b = ((const Entry *)second)->name;
    int order = memcmp(a.at, b.at, remaining(a) < remaining(b) ? remaining(a) : remaining(b));
    return order ? order : (remaining(a) > remaining(b)) - (remaining(a) < remaining(b));
}

static PyObject *features(Bytes map, Entry *entries) {
    Py_ssize_t count = 0;
    for (Bytes entry; remaining(map); count++)
        if (count == MAX_FEATURES || !read_field(&map, 1, &entry) || !read_field(&entry, 1, &entries[count].name) ||
            !read_only_field(entry, 2, &entries[count].feature))
            return NULL;
    qsort(entries, count, sizeof *entries, by_name);
    PyObject *dict = PyDict_New();
    for (Py_ssize_t i = 0; dict && i < count; i++) {
        PyObject *name = PyUnicode_DecodeUTF8((const char *)entries[i].name.at, remaining(entries[i].name), NULL);
        PyObject *values = name ? feature_values(entries[i].feature) : NULL;
        if (!values || PyDict_SetItem(dict, name, values) || PyDict_Size(dict) == i) Py_CLEAR(dict);
        Py_XDECREF(name);
        Py_XDECREF(values);
    }
    return dict;
}

static PyObject *example(Bytes payload) {
    Bytes map;
    if (!read_only_field(payload, 1, &map)) return NULL;
    size_t most = remaining(map) / 2 + 1; /* an entry takes two bytes or more */
    Entry *entries = malloc((most < MAX_FEATURES ? most : MAX_FEATURES) * sizeof *entries);
    if (!entries) return PyErr_NoMemory();
    PyObject *record = features(map, entries);
    free(entries);
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) PyErr_Clear();
    return record;
}

static bool matches(Bytes data, const uint8_t *stated, void *copy) {
    uint32_t crc = crc_extend(0, data.at, remaining(data), data.end, copy);
    return (uint32_t)((crc >> 15 | crc << 17) + 0xa282ead8u) == (uint32_t)load_int(stated, CRC_BYTES);
}

static PyObject *unframe(Bytes *input, bool parse) {
    Bytes length, data, checksum;
    if (!read_bytes(input, 8, &length) || !read_bytes(input, CRC_BYTES, &checksum) ||
        !matches(length, checksum.at, NULL) || !read_bytes(input, (uint64_t)load_int(length.at, 8), &data) ||
        !read_bytes(input, CRC_BYTES, &checksum))
        return NULL;
    if (parse) return matches(data, checksum.at, NULL) ? example(data) : NULL;
    PyObject *payload = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)remaining(data));
    if (payload && !matches(data, checksum.at, PyBytes_AsString(payload))) Py_CLEAR(payload);
    return payload;
}

PyObject *py_unframe(PyObject *self, PyObject *args) {
    Py_buffer view;
    int parse;
    if (!PyArg_ParseTuple(args, "y*p", &view, &parse)) return NULL;
    const uint8_t *start = view.buf, *done = start;
    Bytes input = {start, start + view.len};
    PyObject *records = PyList_New(0), *record;
    while (records && (record = unframe(&input, parse))) {
        if (PyList_Append(records, record)) Py_CLEAR(records);
        Py_DECREF(record);
        done = input.at;
    }
    Py_ssize_t size = done - start;
    PyBuffer_Release(&view);
    if (PyErr_Occurred()) Py_CLEAR(records);
    return records ? Py_BuildValue("Nn", records, size) : NULL;
}
