"""Users' classes: found among those that are loaded, never imported or constructed, or taught by register()."""

import dataclasses
import enum
import gc
import io
import subprocess
import sys
import types
import uuid
from typing import NamedTuple

import numpy as np
import pytest

import shufcache as sc
from shufcache._records import kinds
from tests.records.codec.values import Sample, assert_round_trip, stored
from tests.support import assert_same

DATACLASS = "import dataclasses\n@dataclasses.dataclass\nclass Thing:\n    x: int\n"
DEFINITIONS = {
    "dataclass": DATACLASS,
    "namedtuple": "import collections\nThing = collections.namedtuple('Thing', 'x')\n",
    "enum": "import enum\nclass Thing(enum.Enum):\n    x = 1\n",
}


@pytest.fixture(autouse=True)
def registrations_are_undone():
    before = dict(kinds.REGISTERED)
    yield
    kinds.REGISTERED.clear()
    kinds.REGISTERED.update(before)


class Module:
    """A module that can be loaded, edited and unloaded, as between two runs of a program."""

    def __init__(self):
        self.name = f"module_{uuid.uuid4().hex}"

    def load(self, code):
        self.unload()
        module = sys.modules[self.name] = types.ModuleType(self.name)
        exec(code, vars(module))
        return module

    def unload(self):
        if sys.modules.pop(self.name, None):
            gc.collect()


@pytest.fixture
def module():
    module = Module()
    yield module
    sys.modules.pop(module.name, None)


def test_no_constructor_or_hook_runs_on_reading():
    calls = []

    @dataclasses.dataclass
    class Watched:
        x: int

        def __new__(cls, x):
            calls.append("new")
            return super().__new__(cls)

        def __post_init__(self):
            calls.append("init")
            self.x += 1

        def __setattr__(self, name, value):
            calls.append("setattr")
            super().__setattr__(name, value)

    class Shifted(NamedTuple("Base", [("x", int)])):
        def __new__(cls, x):
            calls.append("new")
            return super().__new__(cls, x + 1)

    records = [(Watched(1), Shifted(1))]
    calls.clear()
    assert_round_trip(records)
    [batch] = stored(records).batch(1)
    assert [part.x.tolist() for part in batch] == [[2], [2]]
    assert calls == []


@pytest.mark.parametrize("attribute", ["x", "_x"])
def test_a_field_that_converts_its_value_does_not_convert_it_twice(attribute):
    class Scaled:
        def __get__(self, instance, owner):
            return vars(instance)[attribute] + 1 if instance else 0

        def __set__(self, instance, value):
            vars(instance)[attribute] = value * 10

    @dataclasses.dataclass
    class Reading:
        x: int = Scaled()

    data = stored([Reading(2)])
    assert (data[0].x, vars(data[0])) == (21, {attribute: 20})
    assert data.batch(1)[0].x.tolist() == sc.from_sequence([Reading(2)]).batch(1)[0].x.tolist() == [21]


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_a_class_that_is_not_loaded_is_named_and_never_imported(kind, module, tmp_path, monkeypatch):
    stored([module.load(DEFINITIONS[kind]).Thing(1)], tmp_path / "cache")
    module.unload()
    (tmp_path / f"{module.name}.py").write_text(DEFINITIONS[kind])
    monkeypatch.syspath_prepend(tmp_path)
    data = sc.load(tmp_path / "cache")
    for read in data, data.batch(1):
        with pytest.raises(sc.UnsupportedTypeError, match=f"{kind} '{module.name}.Thing'.*Import or define it"):
            list(read)
    assert module.name not in sys.modules

    merged = sc.merge([tmp_path / "cache"], tmp_path / "merged")
    assert (merged.info().count, merged.verify()) == (1, [])

    thing = module.load(DEFINITIONS[kind]).Thing(1)
    assert_same(data[0], thing)


def test_a_lazy_module_is_not_asked_for_the_class(module, tmp_path):
    stored([module.load(DATACLASS).Thing(1)], tmp_path)
    lazy = module.load("asked = []\ndef __getattr__(name):\n    asked.append(name)\n    raise AttributeError(name)")
    with pytest.raises(sc.UnsupportedTypeError):
        sc.load(tmp_path)[0]
    assert "Thing" not in lazy.asked


@pytest.mark.parametrize("other", ["class Thing: pass", "def Thing(x): raise SystemExit", DEFINITIONS["namedtuple"]])
def test_a_class_of_the_same_name_but_another_kind_is_no_match(other, module, tmp_path):
    stored([module.load(DATACLASS).Thing(1)], tmp_path)
    module.load(other)
    with pytest.raises(sc.UnsupportedTypeError, match="has not loaded"):
        sc.load(tmp_path)[0]


def test_a_class_whose_fields_changed_is_no_match(module, tmp_path):
    stored([module.load(DATACLASS).Thing(1)], tmp_path)
    module.load(DATACLASS + "    y: int = 0")
    with pytest.raises(sc.UnsupportedTypeError, match=r"\('x',\).*\('x', 'y'\).*force=True"):
        sc.load(tmp_path)[0]


def test_enum_members_are_matched_by_name_and_never_by_value(module, tmp_path):
    stored(list(module.load("import enum\nThing = enum.Enum('Thing', 'a b')").Thing), tmp_path)
    edited = module.load("import enum\nThing = enum.Enum('Thing', 'b c')").Thing
    data = sc.load(tmp_path, return_shuffled=False)
    assert data[1] is edited.b
    with pytest.raises(sc.UnsupportedTypeError, match="member 'a'"):
        data[0]


def test_renumbered_flags_never_come_back_as_other_flags(module, tmp_path):
    stored([module.load("import enum\nThing = enum.Flag('Thing', 'a b c')").Thing(3)], tmp_path)
    module.load("import enum\nThing = enum.Flag('Thing', 'a c b')")
    with pytest.raises(sc.UnsupportedTypeError, match=r"member 'a\|b'"):
        sc.load(tmp_path)[0]


def test_a_class_that_a_notebook_cell_defines_again_is_the_one_used(module, tmp_path):
    old = module.load(DATACLASS).Thing
    stored([old(1)], tmp_path)
    new = module.load(DATACLASS).Thing
    assert type(sc.load(tmp_path)[0]) is new


def test_a_class_made_in_a_function_is_the_one_that_was_written():
    def make():
        @dataclasses.dataclass
        class Local:
            x: int

        return Local

    classes = [make() for _ in range(3)]
    for cls in classes:
        assert_round_trip([cls(1)])


def test_a_script_reads_its_classes_when_run_spawned_or_imported(tmp_path):
    (tmp_path / "script.py").write_text(
        DATACLASS
        + """
import multiprocessing
import shufcache as sc

def work():
    assert Thing.__module__ == "__mp_main__" and list(sc.load("main")) == [Thing(1)]
    sc.cache([Thing(2)], "worker").adapt()

if __name__ == "__main__":
    sc.cache([Thing(1)], "main").adapt()
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    print(list(sc.load("worker")) == [Thing(2)])
"""
    )
    importer = "import script, shufcache as sc; print(list(sc.load('main')) == [script.Thing(1)])"
    for arguments in ["script.py"], ["-c", importer]:
        result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.stdout == "True\n", result.stderr


class Box:
    def __init__(self, content):
        self.content = content

    def __eq__(self, other):
        return type(other) is type(self) and other.content == self.content


def register_box(cls=Box, name="box"):
    sc.register(cls, name, lambda box: box.content, cls)


def test_a_registered_type_comes_back_wherever_it_is_nested():
    register_box()
    assert_round_trip([Box(None), {"a": [Box(1), Box(2)]}, Box(Box(Sample("a")))])


def test_a_registered_type_is_a_leaf_of_a_batch_even_if_it_is_a_dataclass():
    sc.register(Sample, "sample", lambda sample: sample.x, Sample)
    data = stored([Sample(1), Sample(2)])
    assert list(data.batch(2)) == list(data.map(lambda record: record).batch(2)) == [[Sample(1), Sample(2)]]


def test_only_the_registered_name_is_stored(tmp_path):
    class Renamed(Box):
        pass

    register_box()
    stored([Box(1)], tmp_path)
    del kinds.REGISTERED[Box]
    data = sc.load(tmp_path)
    assert data.info().fields == {"": "box"}
    with pytest.raises(sc.UnsupportedTypeError, match=r"registered as 'box'.*register\(\)"):
        data[0]
    register_box(Renamed)
    assert data[0] == Renamed(1)


def test_a_subclass_of_a_registered_type_is_not_stored_as_its_base():
    class Special(Box):
        pass

    register_box()
    with pytest.raises(sc.UnsupportedTypeError, match="Special"):
        stored([Special(1)])


def test_a_name_belongs_to_one_class_which_may_be_defined_again(module):
    code = "class Thing:\n    def __init__(self, content): self.content = content"
    register_box(old := module.load(code).Thing)
    register_box(new := module.load(code).Thing)
    assert type(stored([old(1)])[0]) is new
    with pytest.raises(ValueError, match="'box' is registered for Thing"):
        register_box()


@pytest.mark.parametrize("cls", [int, dict, np.ndarray, np.float32])
def test_a_core_type_cannot_be_registered(cls):
    with pytest.raises(ValueError, match="built into"):
        register_box(cls)


@pytest.mark.parametrize("arguments", [(Box(1), "box", id, id), (Box, 1, id, id), (Box, "box", None, id)])
def test_register_checks_its_arguments(arguments):
    with pytest.raises(TypeError, match="a class, a name, and two functions"):
        sc.register(*arguments)


def test_an_error_in_encode_comes_through_with_the_record_number():
    sc.register(Box, "box", lambda box: 1 / box.content, Box)
    with pytest.raises(ZeroDivisionError) as caught:
        stored([{"a": Box(1)}, {"a": Box(0)}])
    assert "record 1, at record['a']" in caught.value.__notes__[0]


def test_an_error_in_decode_comes_through_with_the_record_number():
    sc.register(Box, "box", lambda box: box.content, lambda content: Box(1 / content))
    data = stored([Box(1), Box(0)])
    for read in data, data.batch(2):
        with pytest.raises(ZeroDivisionError) as caught:
            list(read)
        assert "record 1 " in caught.value.__notes__[0]


@pytest.mark.parametrize("failing", [0, 1])
def test_stop_iteration_in_encode_or_decode_never_passes_for_the_end_of_the_data(failing):
    def stop(content):
        return next(iter(())) if content == 2 else content

    encode, decode = (stop if failing == side else int for side in (0, 1))
    sc.register(Box, "box", lambda box: encode(box.content), lambda content: Box(decode(content)))
    for read in (lambda data: data), (lambda data: data.batch(1)), (lambda data: data.map(id).batch(4)):
        with pytest.raises((RuntimeError, StopIteration)):
            list(read(stored([Box(1), Box(2), Box(3)])))


def test_a_member_that_its_enum_does_not_list_is_refused():
    class Open(enum.Enum):
        KNOWN = 1

        @classmethod
        def _missing_(cls, value):
            member = object.__new__(cls)
            member._name_, member._value_ = "KNOWN", value
            return member

    with pytest.raises(sc.UnsupportedTypeError, match="does not list this member"):
        stored([Open(2)])


@pytest.mark.parametrize("size", [0, 65 << 20], ids=["small", "measured before it is copied"])
def test_encode_is_called_once_for_each_value(size):
    sc.register(io.BytesIO, "file", io.BytesIO.read, io.BytesIO)  # a second call would find nothing left
    before, blob, after = stored([(io.BytesIO(b"before"), bytes(size), [io.BytesIO(b"after")])])[0]
    assert (before.read(), len(blob), after[0].read()) == (b"before", size, b"after")


def test_decode_never_sees_a_damaged_value(tmp_path):
    seen = []
    sc.register(Box, "box", lambda box: box.content, seen.append)
    stored([(Box(b"intact"), bytes(2000))], tmp_path).close()
    [file] = tmp_path.glob("*.flat")
    file.write_bytes(file.read_bytes().replace(b"intact", b"broken"))
    for read in sc.load(tmp_path), sc.load(tmp_path).batch(1):
        with pytest.raises(sc.CorruptCacheError):
            list(read)
    assert b"broken" not in seen


def test_encode_may_refill_one_array_also_in_a_large_record():
    scratch = np.zeros(1, int)
    sc.register(Box, "box", lambda box: scratch.fill(box.content) or scratch, lambda array: Box(array.item()))
    first, second, _ = stored([(Box(1), Box(2), bytes(65 << 20))])[0]
    assert (first, second) == (Box(1), Box(2))
