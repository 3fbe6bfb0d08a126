"""Holds the rows of a large write, so that memory stays flat."""

import copyreg
import pickle
import tempfile
from collections.abc import Iterator
from typing import IO

from flu_django.capture.orm.rows import Raw


class _Pickler(pickle.Pickler):
    dispatch_table = copyreg.dispatch_table | {memoryview: lambda view: (bytes, (view.tobytes(),))}  # psycopg2's bytes.


class Spool:
    """The first chunk stays in memory. The others wait in a temporary file, which has no name."""

    def __init__(self) -> None:
        self.count = 0
        # A chunk itself, or where it starts in the file.
        self._chunks: list[list[Raw] | int] = []
        self._file: IO[bytes] | None = None

    def add(self, chunk: list[Raw]) -> None:
        if chunk:
            self._chunks.append(self._store(chunk) if self._chunks else chunk)
            self.count += len(chunk)

    def _store(self, chunk: list[Raw]) -> list[Raw] | int:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            start = self._file.seek(0, 2)
            _Pickler(self._file).dump(chunk)
            self._file.flush()
        except Exception:  # A full disk, or a driver's value that cannot be pickled, must not fail the write.
            return chunk
        return start

    def __iter__(self) -> Iterator[list[Raw]]:
        for chunk in self._chunks:
            if isinstance(chunk, list):
                yield chunk
            elif self._file:
                self._file.seek(chunk)
                yield pickle.load(self._file)

    def __del__(self) -> None:
        if self._file:
            self._file.close()
