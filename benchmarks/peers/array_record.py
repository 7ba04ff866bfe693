"""ArrayRecord with pickled records, set up as its performance guide advises for random access."""

from collections.abc import Iterable
from threading import local

from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from benchmarks.peers.base import Store, dumps, loads
from benchmarks.workloads import Record

FILE = "data.array_record"


class ArrayRecord(Store):
    def write(self) -> None:
        # With groups of one, a read decodes no other record.
        writer = ArrayRecordWriter(str(self.folder / FILE), "group_size:1,uncompressed")
        for record in self.source:
            writer.write(dumps(record))
        writer.close()

    def open(self) -> None:
        self.reader, self._own = self._new_reader(), local()

    def _new_reader(self) -> ArrayRecordReader:
        return ArrayRecordReader(
            str(self.folder / FILE),
            "readahead_buffer_size:0,max_parallelism:0",  # reading ahead helps only in file order
            file_reader_buffer_size=32768,  # as in the library's own data source
        )

    def at(self, index: int) -> Record:
        return loads(self.reader.read([index])[0])

    def take(self, indices: list[int]) -> Iterable[Record]:
        if not hasattr(self._own, "reader"):  # a reader serves one thread
            self._own.reader = self._new_reader()
        return map(loads, self._own.reader.read(indices))
