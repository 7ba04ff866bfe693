"""The manifest: what may happen to its text, and what is refused."""

import hashlib
import json

import pytest

import shufcache as sc
from tests.processes import snapshot

RECORDS = ["a", "bb", {"c": 3}]


@pytest.fixture
def manifest(tmp_path):
    sc.cache(RECORDS, tmp_path, key="café").adapt()
    return tmp_path / "manifest.json"


def edit(manifest, change):
    """Changes a manifest and gives it a valid checksum, as another writer would."""
    document = json.loads(manifest.read_bytes())
    del document["checksum"]
    change(document)
    checksum = hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    manifest.write_text(json.dumps(document | {"checksum": checksum}))


def records(manifest):
    return list(sc.load(manifest.parent, return_shuffled=False))


RESAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "sorted on one line": lambda text: json.dumps(json.loads(text), sort_keys=True, ensure_ascii=False).encode(),
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_manifest_that_an_editor_saved_again_still_opens(manifest, how):
    manifest.write_bytes(RESAVED[how](manifest.read_text()))
    assert records(manifest) == RECORDS


def test_fields_that_a_later_release_adds_are_ignored(manifest):
    edit(manifest, lambda document: [part.update(new=1) for part in (document, document["origin"], *document["parts"])])
    assert records(manifest) == RECORDS


def test_a_newer_format_is_refused_by_every_call_and_not_touched(manifest):
    path, other = manifest.parent, sc.cache([1]).adapt()
    edit(manifest, lambda document: document.update(version=2, parts="laid out anew"))
    before = snapshot(path)
    for attempt in (
        lambda: sc.load(path),
        lambda: list(sc.cache([1], path)),
        lambda: sc.cache([1], path).adapt(),
        lambda: sc.cache([1], path).adapt(force=True),
        lambda: sc.merge([other.info().path], path, force=True),
        lambda: other.copy_to(path),
    ):
        with pytest.raises(sc.FormatVersionError, match=r"version 2.*Upgrade"):
            attempt()
    assert snapshot(path) == before


def test_a_newer_format_with_another_kind_of_checksum_is_not_replaced_either(manifest):
    manifest.write_text('{"format": "shufcache", "version": 2}')
    with pytest.raises(sc.FormatVersionError):
        sc.cache([1], manifest.parent).adapt(force=True)


def test_a_change_to_any_byte_is_refused_or_harmless(manifest):
    content, refused = manifest.read_bytes(), 0
    with manifest.open("r+b", buffering=0) as file:
        for at in range(len(content)):
            file.seek(0)
            file.write(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
            try:
                assert records(manifest) == RECORDS
            except sc.CorruptCacheError:
                refused += 1
    assert refused > len(content) / 2


@pytest.mark.parametrize("content", [b"", b"\0" * 900, b"[]", b"null", b'{"format": "shufc', b"[" * 100_000], ids=len)
def test_a_damaged_manifest_is_named_and_replaced_only_by_force(manifest, content):
    manifest.write_bytes(content)
    before, data = snapshot(manifest.parent), sc.cache([1], manifest.parent)
    for attempt in (lambda: records(manifest)), data.adapt:
        with pytest.raises(sc.CorruptCacheError, match=r"manifest\.json.*force=True"):
            attempt()
    assert (data.adapted, snapshot(manifest.parent)) == (False, before)
    assert list(data.adapt(force=True)) == [1]
    assert len(list(manifest.parent.glob("*.flat"))) == 1


INVALID = {
    "a count that is not the parts' sum": lambda document: document.update(count=4),
    "version 0": lambda document: document.update(version=0),
    "no origin": lambda document: document.pop("origin"),
    "a part twice": lambda document: document.update(parts=document["parts"] * 2, count=6),
    "a part outside the folder": lambda document: document["parts"][0].update(id="../../other"),
    "an unknown back end": lambda document: document["parts"][0].update(backend="tape"),
    "a negative size": lambda document: document["parts"][0].update(size=-1),
    "a stride that does not fit": lambda document: document["parts"][0].update(stride=10**9),
    "a missing table of layouts": lambda document: document["parts"][0].update(layouts=7),
    "a layout that is none": lambda document: document.update(layouts=[["wQ=="]]),
}


@pytest.mark.parametrize("what", INVALID)
def test_a_manifest_that_contradicts_itself_is_refused_despite_its_checksum(manifest, what):
    edit(manifest, INVALID[what])
    with pytest.raises(sc.CorruptCacheError, match=r"manifest\.json"):
        records(manifest)
