"""The stores that are compared, one module each. A store's library is imported only when it is loaded."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from benchmarks.peers.base import Store


@dataclass(frozen=True)
class Peer:
    label: str
    store: str  # module.Class within this package
    library: str  # the module that it needs
    rival: bool = True  # whether it can be the "best peer" of a target

    @property
    def installed(self) -> bool:
        return find_spec(self.library) is not None

    def load(self) -> type[Store]:
        module, name = self.store.split(".")
        store: type[Store] = getattr(import_module(f"{__name__}.{module}"), name)
        return store


PEERS = {
    "shufcache": Peer("shufcache, flat", "shufcache.Flat", "shufcache", rival=False),
    "raw": Peer("raw limit", "raw.Raw", "numpy", rival=False),
    "shufcache-lmdb": Peer("shufcache, lmdb", "shufcache.Lmdb", "shufcache", rival=False),
    "lmdb": Peer("LMDB with pickle", "lmdb.LmdbPickle", "lmdb"),
    "bagz": Peer("Bagz", "bagz.Bagz", "bagz"),
    "arrayrecord": Peer("ArrayRecord", "array_record.ArrayRecord", "array_record"),
    "granular": Peer("granular", "granular.Granular", "granular"),
    "lance": Peer("Lance", "lance.Lance", "lance"),
    "datasets": Peer("Hugging Face datasets", "datasets.HuggingFace", "datasets"),
    "tfdata": Peer("tf.data", "tfdata.TfData", "tensorflow"),
}

DISTRIBUTIONS = [
    *("shufcache", "numpy", "lmdb", "bagz", "array_record", "granular"),
    *("pylance", "datasets", "pyarrow", "tensorflow", "tensorflow_cpu"),
]
