"""Small files of each format that the sources read, written without the code under test."""

import bz2
import gzip
import io
import lzma
import struct
import tarfile
import zlib

import google_crc32c
import zstandard

COMPRESSORS = {
    "plain": bytes,
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": lambda data: zstandard.ZstdCompressor(write_checksum=True).compress(data),
}
TFRECORD_COMPRESSORS = COMPRESSORS | {"zlib": zlib.compress}


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def tfrecords(payloads):
    return b"".join(checked(struct.pack("<Q", len(payload))) + checked(payload) for payload in payloads)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def field(number, data):
    return bytes([number * 8 + 2]) + varint(len(data)) + data


def feature(values):
    if isinstance(values, list):
        return field(1, b"".join(field(1, item) for item in values))
    if values.dtype.kind == "f":
        return field(2, field(1, values.tobytes()))
    return field(3, field(1, b"".join(map(varint, values.tolist()))))


def example(features):
    """A tf.train.Example of lists of bytes, float32 arrays and int64 arrays."""
    entries = (field(1, name.encode()) + field(2, feature(values)) for name, values in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def archive(members, format=tarfile.PAX_FORMAT):
    """A tar file of (name, data) pairs. In place of data, a dict sets the header's fields."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as writer:
        for name, data in members:
            header = tarfile.TarInfo(name)
            for attribute, value in (data if isinstance(data, dict) else {"size": len(data)}).items():
                setattr(header, attribute, value)
            writer.addfile(header, None if isinstance(data, dict) else io.BytesIO(data))
    return file.getvalue()
