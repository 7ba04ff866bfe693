"""A cache's URL: which client serves it, and how it is shown without the credentials that it may hold."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit


class Service(NamedTuple):
    extra: str
    module: str
    writable: bool = True


_S3, _GCS, _AZURE = Service("s3", "s3fs"), Service("gcs", "gcsfs"), Service("azure", "adlfs")
_HTTP = Service("http", "aiohttp", writable=False)
_SERVICES = {"s3": _S3, "gs": _GCS, "gcs": _GCS, "az": _AZURE, "abfs": _AZURE, "abfss": _AZURE}
_SERVICES |= {"http": _HTTP, "https": _HTTP}
_PUBLIC_OPTION = re.compile("endpoint|region|account_name|project|profile", re.IGNORECASE)
_SECRET_VARIABLE = re.compile("^(AWS|AZURE|GOOGLE|FSSPEC).*(KEY|SECRET|TOKEN|SAS|CONNECTION)")


def is_url(path: object) -> bool:
    return isinstance(path, str) and re.match(r"\w{2,}://", path) is not None


class Url:
    """No message here repeats a URL that has not been understood, since any part of it might be a secret."""

    def __init__(self, text: str, options: Mapping[str, Any] | None) -> None:
        scheme, _, rest = text.partition("://")
        self.scheme, self.text = scheme.lower(), text
        if self.scheme not in _SERVICES:
            known = ", ".join(f"{name}://" for name in _SERVICES)
            raise ValueError(f"shufcache does not read {scheme}:// URLs. Give a plain path, or one of {known}.")
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(options).__name__}.")
        self.service, self.options = _SERVICES[self.scheme], dict(options or {})
        self._secrets = {*_texts(self.options)}
        if self.service is _HTTP:
            self._split_http(rest)
        elif not rest.strip("/") or ":" in rest.partition("/")[0] or "?" in rest:
            raise ValueError(
                f"Write this URL as {self.scheme}://bucket/folder. Credentials and an endpoint go in storage_options."
            )
        else:
            self._base = self.shown = f"{self.scheme}://{rest.rstrip('/')}"
            self._query = ""

    def _split_http(self, rest: str) -> None:
        try:
            split = urlsplit(f"{self.scheme}://{rest}")
            valid = split.hostname and split.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ValueError("This URL has no valid host and port. In a password, write / as %2F, ? as %3F, # as %23.")
        path = split.path.rstrip("/")
        self._base, self._query = f"{self.scheme}://{split.netloc}{path}", split.query and f"?{split.query}"
        self.shown = f"{self.scheme}://{split.netloc.rpartition('@')[2]}{path}"
        self._secrets |= {form for text in (split.password or "", split.query) for form in (text, unquote(text))}

    def of(self, name: str) -> str:
        """What the client is given for one of the cache's files."""
        return f"{self._base}/{name}{self._query}"

    def scrubbed(self, message: str) -> str:
        """A client's message, without anything that could be a credential."""
        message = re.sub(r"\?\S+", "", re.sub(r"(https?://)[^\s/]*@", r"\1", message))
        secrets = self._secrets | {value for name, value in os.environ.items() if _SECRET_VARIABLE.match(name)}
        for secret in sorted({secret.strip() for secret in secrets}, key=len, reverse=True):
            message = message.replace(secret, "***") if len(secret) >= 4 else message
        return message


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        yield repr(value.strip())[1:-1]  # as a message that quotes it has it
    elif isinstance(value, bytes):
        yield repr(value.strip())[2:-1]
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from () if _PUBLIC_OPTION.search(str(name)) else _texts(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
