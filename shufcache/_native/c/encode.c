/* A record to its layout and its body, in one walk. Types outside the core go to Python's `lower`. */
#include "kernel.h"

/* A body past this size is measured to its end first, so that one past the limit is refused without a copy. */
#define UNMEASURED_BYTES ((size_t)1 << 26)

static bool encode_value(Encoder *encoder, PyObject *value, int depth);

static bool refuse(PyObject *kind) {
    PyErr_SetNone(kind);
    return false;
}

/* Sets `at` to where the new bytes go, or to NULL if they are only counted. */
static bool extend(Output *output, size_t size, uint8_t **at) {
    *at = NULL;
    if (size > MAX_RECORD_BYTES - output->size) return refuse(PyExc_OverflowError);
    bool kept = output->size + size <= output->budget;
    if (kept && output->size + size > output->capacity) {
        size_t capacity = output->size + size + output->capacity;
        uint8_t *data = realloc(output->data == output->small ? NULL : output->data, capacity);
        if (!data) return PyErr_NoMemory();
        if (output->data == output->small) memcpy(data, output->small, output->size);
        output->data = data;
        output->capacity = capacity;
    }
    if (kept) *at = output->data + output->size;
    output->size += size;
    return true;
}

static inline bool put(Output *output, const void *data, size_t size) {
    uint8_t *at;
    if (output->size + size <= sizeof output->small) { /* there is always that much room */
        at = output->data + output->size;
        output->size += size;
    } else if (!extend(output, size, &at)) {
        return false;
    }
    if (at) memcpy(at, data, size);
    return true;
}

static inline bool put_byte(Output *output, uint8_t byte) { return put(output, &byte, 1); }

static inline bool put_varint(Output *output, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        if (!put_byte(output, (uint8_t)value | 0x80)) return false;
    return put_byte(output, (uint8_t)value);
}

static bool put_bytes(Output *output, PyObject *bytes) {
    char *data;
    Py_ssize_t size;
    return !PyBytes_AsStringAndSize(bytes, &data, &size) && put_varint(output, size) && put(output, data, size);
}

/* Encodes afresh: asking a str for its UTF-8 would leave a copy attached to the caller's object. */
static bool put_text(Output *output, PyObject *text) {
    if ((size_t)PyUnicode_GetLength(text) > MAX_RECORD_BYTES) return refuse(PyExc_OverflowError);
    PyObject *bytes = PyUnicode_AsEncodedString(text, NULL, "surrogatepass");
    bool done = bytes && put_bytes(output, bytes);
    Py_XDECREF(bytes);
    return done;
}

/* Keys are short and recur, so for them that copy is welcome. */
static bool put_key(Output *output, PyObject *key) {
    Py_ssize_t size;
    const char *data = PyUnicode_AsUTF8AndSize(key, &size);
    if (data) return put_varint(output, size) && put(output, data, size);
    PyErr_Clear(); /* it has a lone surrogate */
    return put_text(output, key);
}

/* Encodes a container's item. On failure, adds the step to the trail that leads to the failing value. */
static bool encode_item(Encoder *encoder, PyObject *container, Py_ssize_t position, PyObject *item, int depth) {
    if (!item) return false;
    Py_INCREF(item); /* `lower` runs Python code, which might take the item out of its container */
    bool done = encode_value(encoder, item, depth);
    Py_DECREF(item);
    if (done) return true;
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyObject *step = Py_BuildValue("On", container, position);
    if (step) PyList_Append(encoder->trail, step);
    Py_XDECREF(step);
    PyErr_Restore(kind, error, traceback);
    return false;
}

static bool encode_parts(Encoder *encoder, PyObject *owner, PyObject *parts, int depth) {
    Py_ssize_t count = PyTuple_Size(parts);
    bool done = put_varint(&encoder->layout, count);
    for (Py_ssize_t i = 0; done && i < count; i++)
        done = encode_item(encoder, owner, i, PyTuple_GetItem(parts, i), depth);
    return done;
}

static bool encode_lowered(Encoder *encoder, PyObject *value, int depth) {
    /* A user's encoder may use its value up, as reading a file does. So only a walk that is kept may call it. */
    if (encoder->body.size > encoder->body.budget) return true;
    encoder->body.budget = MAX_RECORD_BYTES;
    PyObject *tag, *parts, *lowered = PyObject_CallFunctionObjArgs(encoder->lower, value, NULL);
    int nests;
    bool done = lowered && PyArg_ParseTuple(lowered, "OO!p", &tag, &PyTuple_Type, &parts, &nests) &&
                (depth + nests <= MAX_NESTING || refuse(PyExc_RecursionError));
    if (done && tag == Py_None) done = encode_item(encoder, value, 0, PyTuple_GetItem(parts, 0), depth + nests);
    else if (done)
        done = put_byte(&encoder->layout, OP_WRAPPED) && put_bytes(&encoder->layout, tag) &&
               encode_parts(encoder, value, parts, depth + nests);
    Py_XDECREF(lowered);
    return done;
}

static bool has_text_keys(PyObject *dict) {
    PyObject *key;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, NULL);)
        if (!PyUnicode_CheckExact(key)) return false;
    return true;
}

static bool encode_dict(Encoder *encoder, PyObject *dict, int depth) {
    PyObject *key, *value;
    Py_ssize_t count = PyDict_Size(dict), at = 0, i = 0;
    if (!put_byte(&encoder->layout, OP_DICT) || !put_varint(&encoder->layout, count)) return false;
    for (; i < count && PyDict_Next(dict, &at, &key, &value) && PyUnicode_CheckExact(key); i++)
        if (!put_key(&encoder->layout, key) || !encode_item(encoder, dict, i, value, depth)) return false;
    if (i == count && PyDict_Size(dict) == count) return true;
    PyErr_SetString(PyExc_RuntimeError, "dictionary changed size during iteration");
    return false;
}

/* The bytes that each item needs, or 0 unless all are ints of 64 bits or fewer. */
static int int_width(PyObject *list, Py_ssize_t count) {
    uint64_t bits = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        int overflow;
        PyObject *item = PyList_GetItem(list, i);
        if (!PyLong_CheckExact(item)) return 0;
        int64_t value = PyLong_AsLongLongAndOverflow(item, &overflow);
        if (overflow) return 0;
        bits |= (uint64_t)(value < 0 ? ~value : value);
    }
    return bits >> 31 ? 8 : bits >> 15 ? 4 : bits >> 7 ? 2 : 1;
}

static bool encode_ints(Encoder *encoder, PyObject *list, Py_ssize_t count, int width) {
    uint8_t *at;
    if (!put_byte(&encoder->layout, OP_INTS) || !put_byte(&encoder->body, (uint8_t)width) ||
        !extend(&encoder->body, (size_t)count * width, &at))
        return false;
    for (Py_ssize_t i = 0; at && i < count; i++) {
        int64_t value = PyLong_AsLongLong(PyList_GetItem(list, i));
        for (int byte = 0; byte < width; byte++) *at++ = (uint8_t)((uint64_t)value >> 8 * byte);
    }
    return true;
}

/* Turns "sequence of A" at `start`, followed by item `position`'s layout B, into "list of A, A, ..., B". */
static bool spell_out(Output *layout, size_t start, size_t first_size, Py_ssize_t position, Py_ssize_t count) {
    size_t size = layout->size - start - 1;
    uint8_t *saved = malloc(size);
    if (!saved) return PyErr_NoMemory();
    memcpy(saved, layout->data + start + 1, size);
    layout->size = start;
    bool done = put_byte(layout, OP_LIST) && put_varint(layout, count);
    for (Py_ssize_t i = 0; done && i < position; i++) done = put(layout, saved, first_size);
    done = done && put(layout, saved + first_size, size - first_size);
    free(saved);
    return done;
}

static bool encode_list(Encoder *encoder, PyObject *list, int depth) {
    Output *layout = &encoder->layout;
    Py_ssize_t count = PyList_Size(list);
    if (!put_varint(&encoder->body, count)) return false;
    int width = int_width(list, count);
    if (width) return encode_ints(encoder, list, count, width);

    size_t start = layout->size, body_start = encoder->body.size, first_size = 0;
    bool alike = true;
    if (!put_byte(layout, OP_SEQUENCE)) return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        size_t mark = layout->size;
        if (!encode_item(encoder, list, i, PyList_GetItem(list, i), depth)) return false;
        if (!alike) continue;
        size_t size = layout->size - mark;
        alike = i == 0 ? encoder->body.size > body_start
                       : size == first_size && !memcmp(layout->data + start + 1, layout->data + mark, size);
        if (!alike && !spell_out(layout, start, first_size, i, count)) return false;
        if (i == 0) first_size = size;
        else if (alike) layout->size = mark;
    }
    return true;
}

static bool is_raw(PyArray_Descr *dtype) { return !PyDataType_REFCHK(dtype) && PyDataType_ELSIZE(dtype) > 0; }

static PyObject *tag_of(Encoder *encoder, PyArray_Descr *dtype) {
    int slot = (unsigned)dtype->type_num % REMEMBERED_DTYPES;
    /* The fields of a structured dtype can be renamed in place. */
    if (encoder->last_dtypes[slot] == (PyObject *)dtype && !PyDataType_HASFIELDS(dtype)) return encoder->last_tags[slot];
    PyObject *tag = PyObject_GetItem(encoder->dtypes, (PyObject *)dtype);
    if (!tag) return NULL;
    Py_XDECREF(encoder->last_dtypes[slot]);
    Py_XDECREF(encoder->last_tags[slot]);
    encoder->last_dtypes[slot] = Py_NewRef((PyObject *)dtype);
    return encoder->last_tags[slot] = tag;
}

/* NumPy copies a structured item field by field, which would leave stray memory in the gaps between them. */
static PyObject *strided_bytes(PyArrayObject *array) {
    if (!PyDataType_HASFIELDS(PyArray_DESCR(array))) return PyArray_ToString(array, NPY_CORDER);
    PyArray_Descr *opaque = PyArray_DescrNewFromType(NPY_VOID);
    if (!opaque) return NULL;
    PyDataType_SET_ELSIZE(opaque, PyArray_ITEMSIZE(array));
    PyObject *view = PyArray_View(array, opaque, NULL);
    PyObject *bytes = view ? PyArray_ToString((PyArrayObject *)view, NPY_CORDER) : NULL;
    Py_XDECREF(view);
    return bytes;
}

static bool encode_array(Encoder *encoder, PyArrayObject *array, int op) {
    PyObject *tag = tag_of(encoder, PyArray_DESCR(array));
    bool done = tag && put_byte(&encoder->layout, (uint8_t)op) && put_bytes(&encoder->layout, tag) &&
                (op == OP_SCALAR || put_varint(&encoder->layout, PyArray_NDIM(array)));
    for (int axis = 0; done && axis < PyArray_NDIM(array); axis++)
        done = put_varint(&encoder->body, PyArray_DIM(array, axis));
    size_t size = (size_t)PyArray_NBYTES(array);
    if (!done || PyArray_IS_C_CONTIGUOUS(array)) return done && put(&encoder->body, PyArray_DATA(array), size);
    uint8_t *at;
    if (!extend(&encoder->body, size, &at)) return false;
    if (!at) return true;
    PyObject *bytes = strided_bytes(array);
    if (!bytes) return false;
    memcpy(at, PyBytes_AsString(bytes), size);
    Py_DECREF(bytes);
    return true;
}

static bool encode_scalar(Encoder *encoder, PyObject *value, int depth) {
    PyArrayObject *array = (PyArrayObject *)PyArray_FromScalar(value, NULL);
    if (!array) return false;
    bool exact = Py_TYPE(value) == PyArray_DESCR(array)->typeobj && is_raw(PyArray_DESCR(array));
    bool done = exact ? encode_array(encoder, array, OP_SCALAR) : encode_lowered(encoder, value, depth);
    Py_DECREF((PyObject *)array);
    return done;
}

static bool encode_value(Encoder *encoder, PyObject *value, int depth) {
    Output *layout = &encoder->layout, *body = &encoder->body;
    PyTypeObject *type = Py_TYPE(value);
    if (type == &PyArray_Type && is_raw(PyArray_DESCR((PyArrayObject *)value)))
        return encode_array(encoder, (PyArrayObject *)value, OP_ARRAY);
    if (type == &PyLong_Type) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (!overflow) return put_byte(layout, OP_INT) && put(body, &number, 8);
    }
    if (type == &PyFloat_Type) {
        double number = PyFloat_AsDouble(value);
        return put_byte(layout, OP_FLOAT) && put(body, &number, 8);
    }
    if (type == &PyUnicode_Type) return put_byte(layout, OP_STR) && put_text(body, value);
    if (type == &PyBytes_Type) return put_byte(layout, OP_BYTES) && put_bytes(body, value);
    if (type == &PyBool_Type) return put_byte(layout, OP_BOOL) && put_byte(body, value == Py_True);
    if (value == Py_None) return put_byte(layout, OP_NONE);
    if (type == &PyList_Type || type == &PyTuple_Type || (type == &PyDict_Type && has_text_keys(value))) {
        if (depth >= MAX_NESTING) return refuse(PyExc_RecursionError);
        if (type == &PyList_Type) return encode_list(encoder, value, depth + 1);
        if (type == &PyDict_Type) return encode_dict(encoder, value, depth + 1);
        return put_byte(layout, OP_TUPLE) && encode_parts(encoder, value, value, depth + 1);
    }
    if (PyArray_IsScalar(value, Generic) && !PyArray_IsScalar(value, Flexible))
        return encode_scalar(encoder, value, depth);
    return encode_lowered(encoder, value, depth);
}

static PyObject *header_of(Encoder *encoder) {
    const Output *layout = &encoder->layout;
    if (encoder->last_header && (size_t)PyBytes_Size(encoder->last_layout) == layout->size &&
        !memcmp(PyBytes_AsString(encoder->last_layout), layout->data, layout->size))
        return encoder->last_header;
    Py_XDECREF(encoder->last_layout);
    Py_XDECREF(encoder->last_header);
    encoder->last_layout = PyBytes_FromStringAndSize((char *)layout->data, layout->size);
    encoder->last_header = encoder->last_layout ? PyObject_GetItem(encoder->headers, encoder->last_layout) : NULL;
    return encoder->last_header;
}

static bool walk(Encoder *encoder, PyObject *record, size_t budget) {
    encoder->layout.size = encoder->body.size = 0;
    encoder->body.budget = budget;
    return encode_value(encoder, record, 0);
}

PyObject *encode_record(Encoder *encoder, PyObject *record) {
    Output *body = &encoder->body;
    bool done = walk(encoder, record, UNMEASURED_BYTES) &&
                (body->size <= body->budget || walk(encoder, record, MAX_RECORD_BYTES));
    PyObject *header = done ? header_of(encoder) : NULL, *result = NULL;
    char *data;
    Py_ssize_t size;
    if (header && !PyBytes_AsStringAndSize(header, &data, &size) &&
        (size + body->size <= MAX_RECORD_BYTES || refuse(PyExc_OverflowError)) &&
        (result = PyBytes_FromStringAndSize(NULL, size + body->size)))
        memcpy((char *)memcpy(PyBytes_AsString(result), data, size) + size, body->data, body->size);
    return result;
}

static void output_open(Output *output) {
    output->data = output->small;
    output->capacity = sizeof output->small;
    output->budget = MAX_RECORD_BYTES;
}

void encoder_open(Encoder *encoder) {
    output_open(&encoder->layout);
    output_open(&encoder->body);
    encoder->last_layout = encoder->last_header = NULL;
    memset(encoder->last_dtypes, 0, sizeof encoder->last_dtypes);
    memset(encoder->last_tags, 0, sizeof encoder->last_tags);
}

void encoder_close(Encoder *encoder) {
    if (encoder->layout.data != encoder->layout.small) free(encoder->layout.data);
    if (encoder->body.data != encoder->body.small) free(encoder->body.data);
    Py_XDECREF(encoder->last_layout);
    Py_XDECREF(encoder->last_header);
    for (int i = 0; i < REMEMBERED_DTYPES; i++) {
        Py_XDECREF(encoder->last_dtypes[i]);
        Py_XDECREF(encoder->last_tags[i]);
    }
}
