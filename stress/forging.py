"""Caches rewritten as docs/internals/format.md says, without shufcache's code, with valid checksums."""

import base64
import hashlib
import json
import struct

import google_crc32c

_PART = "0" * 16


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def blob(data):
    return varint(len(data)) + data


def take_apart(path):
    """The layouts and the stored bodies of a cache of one part. Raises ValueError at a wrong checksum."""
    text = (path / "manifest.json").read_bytes()
    document = json.loads(text)
    if document["checksum"] != _checksum(document):
        raise ValueError("the manifest's checksum is wrong")
    [part] = document["parts"]
    data = (path / f"part-{part['id']}.{part['backend']}").read_bytes()
    if stride := part["stride"]:
        places = [(number * stride, stride) for number in range(part["count"])]
    else:
        places = struct.iter_unpack("<QI", (path / f"part-{part['id']}.index").read_bytes())
    frames = [data[offset : offset + size] for offset, size in places]
    bodies = [frame[:-4] for frame in frames]
    if frames != _frames(bodies, part["salt"]):
        raise ValueError("a frame's checksum is wrong")
    return [base64.b64decode(layout) for layout in document["layouts"][part["layouts"]]], bodies


def forge(path, layouts, bodies, compression=None):
    """Write a cache of these layouts and stored bodies, whatever they hold, and return its manifest."""
    frames, index, size = _frames(bodies, salt=7), b"", 0
    for frame in frames:
        index += struct.pack("<QI", size, len(frame))
        size += len(frame)
    (path / f"part-{_PART}.flat").write_bytes(b"".join(frames))
    (path / f"part-{_PART}.index").write_bytes(index)
    storage = {"backend": "flat", "compression": compression, "count": len(bodies)}
    document = storage | {
        "format": "shufcache",
        "version": 1,
        "build": _PART,
        "origin": {"key": None, "files": None, "listed": [], "steps": [], "code": None, "merged": []},
        "parts": [storage | {"id": _PART, "salt": 7, "size": size, "stride": 0, "raw_size": size, "layouts": 0}],
        "progress": None,
        "layouts": [[base64.b64encode(layout).decode() for layout in layouts]],
    }
    sign(path / "manifest.json", document)
    return document


def sign(file, document):
    file.write_text(json.dumps(document | {"checksum": _checksum(document)}))


def _checksum(document):
    covered = {name: value for name, value in document.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _frames(bodies, salt):
    return [body + struct.pack("<I", google_crc32c.extend(salt ^ number, body)) for number, body in enumerate(bodies)]
