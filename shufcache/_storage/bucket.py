"""A cache's folder in object storage or on a web server, reached through fsspec, with retries."""

import os
import random
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from threading import Event, Lock
from time import monotonic
from typing import Any, TypeVar

from shufcache._base.threads import ShutdownSafeExecutor
from shufcache._storage import manifest
from shufcache._storage.folder import MANIFEST
from shufcache._storage.manifest import Manifest
from shufcache._storage.url import Url

T = TypeVar("T")

CONNECTIONS = 32
ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.25  # doubled after each attempt
TIMEOUT_SECONDS = 20.0
_SLOWEST_BYTES_A_SECOND = 1 << 14  # on one of the connections; a large request gets that much more time
_UPLOAD_PIECE = 16 << 20
_RANGE_NOT_SATISFIABLE = 416
_NEVER = Event()


class Bucket:
    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self.url = Url(url, options)
        self.path = self.url.shown
        # By process, since a client does not survive a fork. The parent's is kept, or its clean-up would run here.
        self._clients: dict[int, Any] = {}
        self._locks: dict[int, Lock] = {}
        service = self.url.service
        if not (find_spec("fsspec") and find_spec(service.module)):
            raise ModuleNotFoundError(
                f"{self} needs fsspec and {service.module}. Install them, or shufcache's extra [{service.extra}]."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.url.text, self.url.options)

    def __str__(self) -> str:
        return self.where()

    def where(self, name: str = "") -> str:
        return repr(f"{self.path}/{name}" if name else self.path)

    @property
    def _client(self) -> Any:
        process = os.getpid()
        with self._locks.setdefault(process, Lock()):
            if process not in self._clients:
                self._clients[process] = self._connect()
            return self._clients[process]

    def _connect(self) -> Any:
        import fsspec

        options, extra = dict(self.url.options), self.url.service.extra
        if extra == "s3":
            options["config_kwargs"] = {"max_pool_connections": CONNECTIONS, **options.get("config_kwargs", {})}
        if extra == "http":  # a range of a compressed reply is not a range of the file
            options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
        cls = fsspec.get_filesystem_class(self.url.scheme)
        options = cls._get_kwargs_from_urls(self.url.of("")) | options  # Azure's URLs can name the account
        client = cls(**options | {"skip_instance_cache": True, "use_listings_cache": False})
        _outlast_the_main_thread(client.loop)
        if extra == "s3":
            client.connect()  # now, or each of the first requests would begin a session of its own
        return client

    def _retrying(self, verb: str, name: str, call: Callable[[Any], T], stopped: Event = _NEVER) -> T:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                return call(self._client)
            except FileNotFoundError:
                failure: OSError = FileNotFoundError(f"Could not {verb} {self.where(name)}: it does not exist.")
                break
            except _SourceError as error:
                raise error.args[0] from None
            except Exception as error:
                failure, transient = self._explained(error, f"Could not {verb} {self.where(name)}", attempt)
            pause = FIRST_PAUSE_SECONDS * 2 ** (attempt - 1) * random.SystemRandom().uniform(0.5, 1)
            if not transient or attempt == ATTEMPTS or stopped.wait(pause):
                break
        raise failure  # out here, so that the client's own error, which may hold credentials, is not attached

    def _explained(self, error: Exception, what: str, attempts: int) -> tuple[OSError, bool]:
        """The error to raise, and whether another attempt may succeed."""
        status = _status(error)
        said = self.url.scrubbed(f"{type(error).__name__}: {error}".removesuffix(": "))[:500]
        if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in type(error).__name__:
            return PermissionError(f"{what} ({said!a}). Check the credentials, or storage_options."), False
        if isinstance(error, ValueError | TypeError) if status is None else status < 500 and status not in (408, 429):
            return OSError(f"{what} ({said!a}). Check the URL and storage_options."), False
        kind = TimeoutError if isinstance(error, TimeoutError) else ConnectionError
        return kind(f"{what} in {attempts} attempts ({said!a}). Check the network and the server."), True

    def get(self, name: str, start: int | None = None, size: int = 0, stopped: Event = _NEVER) -> bytes:
        """A file, or a range of it. That is short only where the file ends."""
        import asyncio

        end = None if start is None else start + size
        seconds = TIMEOUT_SECONDS * (3 if start is None else 1) + size / _SLOWEST_BYTES_A_SECOND

        def fetch(client: Any) -> bytes:
            request = client._cat_file(self.url.of(name), start=start, end=end)  # fsspec's asynchronous interface
            reply, deadline = asyncio.run_coroutine_threadsafe(request, client.loop), monotonic() + seconds
            try:
                while not wait([reply], 0.1).done:
                    if stopped.is_set() or monotonic() > deadline:
                        raise TimeoutError(f"no complete reply in {seconds:.0f} s")
                error = reply.exception()
                return b"" if error and _status(error) == _RANGE_NOT_SATISFIABLE else bytes(reply.result())
            finally:
                reply.cancel()

        data = self._retrying("read", name, fetch, stopped)
        if start is not None and len(data) > size:
            raise OSError(
                f"The server of {self} ignores Range requests, and shufcache reads single records with them. "
                "Use a server that honours them, or download the folder and load that."
            )
        return data

    def read(self, stopped: Event = _NEVER) -> Manifest | None:
        try:
            return manifest.loads(self.get(MANIFEST, stopped=stopped), self.where(MANIFEST))
        except FileNotFoundError:
            return None

    def sizes(self) -> dict[str, int]:
        """What lies directly in the folder."""
        try:
            found = self._retrying("list", "", lambda client: client.ls(self.url.of(""), detail=True))
        except FileNotFoundError:
            return {}
        # A console makes a folder as an empty object with the folder's own name.
        files = (each for each in found if each["type"] == "directory" or not each["name"].endswith("/"))
        return {each["name"].rstrip("/").rpartition("/")[2]: each["size"] for each in files}

    def put(self, name: str, pieces: Callable[[], Iterable[bytes | memoryview]]) -> None:
        """Store a file whole, or not at all."""

        def upload(client: Any) -> None:
            file = client.open(self.url.of(name), "wb", block_size=_UPLOAD_PIECE)
            try:
                for piece in _guarded(pieces()):
                    file.write(bytes(piece))
                file.close()
            except BaseException:
                with suppress(Exception):
                    file.discard()
                file.closed = True  # or dropping it would store what it has so far
                raise

        self._retrying("write", name, upload)

    def remove(self, *names: str) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._retrying("remove", name, lambda client: client.rm_file(self.url.of(name)))  # noqa: B023


@cache
def _outlast_the_main_thread(loop: Any) -> None:
    """The clients look up names and load certificates on their loop's executor."""
    loop.set_default_executor(ShutdownSafeExecutor(CONNECTIONS, "fsspec"))


class _SourceError(Exception):
    """Carries an error of what is being uploaded past the retries."""


def _guarded(pieces: Iterable[T]) -> Iterable[T]:
    try:
        yield from pieces
    except Exception as error:
        raise _SourceError(error) from None


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. Each client keeps it in a place of its own."""
    while error:
        response = getattr(error, "response", None)
        found = [getattr(error, name, None) for name in ("status", "status_code", "code") if name in vars(error)]
        if isinstance(response, dict):
            found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        for status in found:
            if isinstance(status, int) and status >= 300:
                return status
        error = error.__cause__
    return None
