/* Bodies to Python objects, one record at a time. A body is checked as it is read: nothing is returned, and no
 * Python code sees a value, before its checksum has matched. */
#include "kernel.h"

#define DECODE_BYTES (1 << 18) /* one call decodes about this much, so large records are not held in bulk */

static PyObject *malformed(void) {
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_MemoryError)) return NULL;
    PyErr_SetString(CorruptCacheError, "its bytes do not fit its layout");
    return NULL;
}

/* Each item of a sequence takes a byte or more, which bounds what a false count can allocate. */
static bool read_count(const Node *node, Bytes *input, uint64_t *count) {
    *count = (uint64_t)node->count;
    if (node->op != OP_LIST && node->op != OP_SEQUENCE) return true;
    if (!read_varint(input, count)) return false;
    return node->op == OP_LIST ? *count == (uint64_t)node->count : *count <= remaining(*input);
}

static PyObject *decode_items(const Node *node, Bytes *input, Check *check) {
    uint64_t count;
    if (!read_count(node, input, &count)) return malformed();
    bool list = node->op == OP_LIST || node->op == OP_SEQUENCE;
    PyObject *items = list ? PyList_New((Py_ssize_t)count) : PyTuple_New((Py_ssize_t)count);
    for (Py_ssize_t i = 0; items && i < (Py_ssize_t)count; i++) {
        PyObject *item = decode_node(&node->children[node->op == OP_SEQUENCE ? 0 : i], input, check);
        if (!item || (list ? PyList_SetItem(items, i, item) : PyTuple_SetItem(items, i, item))) Py_CLEAR(items);
    }
    return items;
}

static PyObject *decode_dict(const Node *node, Bytes *input, Check *check) {
    PyObject *dict = PyDict_New();
    for (Py_ssize_t i = 0; dict && i < node->count; i++) {
        PyObject *value = decode_node(&node->children[i], input, check);
        if (!value || PyDict_SetItem(dict, PyTuple_GetItem(node->detail, i), value)) Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    return dict;
}

static PyObject *decode_array(const Node *node, Bytes *input, Check *check) {
    npy_intp shape[MAX_RANK];
    Bytes data;
    if (!read_array(node, input, shape, &data)) return malformed();
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(node->detail);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype, node->rank, shape, NULL, NULL, 0, NULL);
    if (!array) return malformed();
    check_copy(check, PyArray_DATA((PyArrayObject *)array), data);
    return node->op == OP_SCALAR ? PyArray_Return((PyArrayObject *)array) : array;
}

static PyObject *decode_ints(Bytes *input) {
    npy_intp count;
    int width;
    Bytes data;
    if (!read_ints(input, &count, &width, &data)) return malformed();
    PyObject *list = PyList_New(count);
    for (npy_intp i = 0; list && i < count; i++) {
        PyObject *item = PyLong_FromLongLong(load_int(data.at + i * width, width));
        if (!item || PyList_SetItem(list, i, item)) Py_CLEAR(list);
    }
    return list;
}

PyObject *decode_node(const Node *node, Bytes *input, Check *check) {
    Bytes data;
    PyObject *value, *parts;
    double number;
    switch (node->op) {
    case OP_NONE: return Py_NewRef(Py_None);
    case OP_BOOL: return read_bytes(input, 1, &data) ? PyBool_FromLong(*data.at) : malformed();
    case OP_INT: return read_bytes(input, 8, &data) ? PyLong_FromLongLong(load_int(data.at, 8)) : malformed();
    case OP_FLOAT:
        if (!read_bytes(input, 8, &data)) return malformed();
        memcpy(&number, data.at, 8);
        return PyFloat_FromDouble(number);
    case OP_STR:
        if (!read_blob(input, &data)) return malformed();
        value = PyUnicode_DecodeUTF8((const char *)data.at, remaining(data), "surrogatepass");
        return value ? value : malformed();
    case OP_BYTES:
        if (!read_blob(input, &data)) return malformed();
        if (remaining(data) < SUMMED_COPY_BYTES) return PyBytes_FromStringAndSize((char *)data.at, remaining(data));
        if ((value = PyBytes_FromStringAndSize(NULL, remaining(data)))) check_copy(check, PyBytes_AsString(value), data);
        return value;
    case OP_INTS: return decode_ints(input);
    case OP_SCALAR:
    case OP_ARRAY: return decode_array(node, input, check);
    case OP_DICT: return decode_dict(node, input, check);
    case OP_WRAPPED:
        if (!(parts = decode_items(node, input, check))) return NULL;
        value = check_passes(check) ? PyObject_CallObject(node->detail, parts) : malformed();
        Py_DECREF(parts);
        return value;
    default: return decode_items(node, input, check);
    }
}

/* Steps over a value without making it. Safe on bytes whose checksum is not yet known to match. */
bool skip_node(const Node *node, Bytes *input) {
    Bytes data;
    npy_intp shape[MAX_RANK];
    int width;
    uint64_t count;
    switch (node->op) {
    case OP_NONE: return true;
    case OP_BOOL: return read_bytes(input, 1, &data);
    case OP_INT:
    case OP_FLOAT: return read_bytes(input, 8, &data);
    case OP_STR:
    case OP_BYTES: return read_blob(input, &data);
    case OP_INTS: return read_ints(input, shape, &width, &data);
    case OP_SCALAR:
    case OP_ARRAY: return read_array(node, input, shape, &data);
    default:
        if (!read_count(node, input, &count)) return false;
        for (uint64_t i = 0; i < count; i++)
            if (!skip_node(&node->children[node->op == OP_SEQUENCE ? 0 : i], input)) return false;
        return true;
    }
}

static PyObject *decode_whole(const Node *layout, Bytes body, Check check) {
    PyObject *record = decode_node(layout, &body, &check);
    if (!record || (!remaining(body) && check_passes(&check))) return record;
    Py_DECREF(record);
    return malformed();
}

PyObject *py_parse(PyObject *self, PyObject *args) {
    PyObject *capsule;
    Py_ssize_t layout, size;
    const uint8_t *data;
    if (!PyArg_ParseTuple(args, "Ony#", &capsule, &layout, &data, &size)) return NULL;
    const Plan *plan = plan_of(capsule);
    if (!plan) return NULL;
    if (layout < 0 || layout >= plan->root.count) return PyErr_Format(PyExc_IndexError, "no such layout");
    return decode_whole(&plan->root.children[layout], (Bytes){data, data + size}, (Check){.crc = -1});
}

PyObject *py_decode(PyObject *self, PyObject *args) {
    PyObject *capsule, *buffers, *rows;
    Py_ssize_t start;
    Spans spans;
    if (!PyArg_ParseTuple(args, "OO!On", &capsule, &PyTuple_Type, &buffers, &rows, &start)) return NULL;
    const Plan *plan = plan_of(capsule);
    if (!plan || !spans_open(&spans, buffers, rows)) return NULL;
    if (start < 0) return PyErr_Format(PyExc_IndexError, "no such row");

    PyObject *records = PyList_New(0);
    size_t bytes = 0;
    for (npy_intp row = start; row < start + PREFETCH_ROWS && row < spans.count; row++) spans_prefetch(&spans, row);
    for (npy_intp row = start; records && row < spans.count && bytes < DECODE_BYTES; row++) {
        Bytes body, next;
        spans_prefetch(&spans, row + PREFETCH_ROWS);
        if (!spans_body(&spans, row, &body)) break;
        if (row + 1 == spans.count || !spans_body(&spans, row + 1, &next)) next = body;
        Check check = {body, spans.rows[row].seed, next.at};
        bytes += remaining(body);
        const Node *layout = plan_layout(plan, spans.rows[row].part, &body);
        if (!layout) break;
        PyObject *record = decode_whole(layout, body, check);
        if (!record && PyErr_ExceptionMatches(PyExc_Exception)) { /* `parse` raises it when its turn comes */
            PyErr_Clear();
            break;
        }
        if (!record || PyList_Append(records, record)) Py_CLEAR(records);
        Py_XDECREF(record);
    }
    return records;
}
