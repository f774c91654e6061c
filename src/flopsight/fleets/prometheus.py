"""Raw samples from Prometheus' HTTP API. No message holds a password or a token."""

import base64
import time
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote, urlsplit, urlunsplit

import httpx
import msgspec
import numpy as np

from flopsight.core.arrays import Floats, Ints
from flopsight.core.errors import InputError

_WAITS_S = (0.5, 1.5)
_TIMEOUT = httpx.Timeout(130, connect=5)
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_MOST_BYTES = 256 * 2**20
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Unavailable(Exception):
    """The server did not answer. With `too_large`, it might for a shorter range."""

    def __init__(self, message: str, *, too_large: bool = False) -> None:
        super().__init__(message)
        self.too_large = too_large


class Matrix(NamedTuple):
    """Each series' labels as JSON, and how many of the samples are its."""

    labels: list[bytes]
    sizes: Ints
    times_ms: Ints
    values: Floats
    warnings: list[str]


class _Series(msgspec.Struct):
    metric: msgspec.Raw
    values: msgspec.Raw = msgspec.Raw(b"[]")


class _Data(msgspec.Struct):
    result: list[_Series] = []


class _Reply(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] = []


def quoted(value: str) -> str:
    """A label's value as a PromQL string, whose escapes are JSON's."""
    return msgspec.json.encode(value).decode()


class Server:
    """`shown` is the URL without what may be secret."""

    def __init__(self, url: str, token: str | None, basic: str | None, tenant: str | None) -> None:
        try:
            parts = urlsplit(url.strip())
            host = parts.netloc.rpartition("@")[2]
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
            if "@" in parts.path + parts.query + parts.fragment:
                raise ValueError
            path = parts.path.rstrip("/").removesuffix("/graph").removesuffix("/api/v1")
            self.shown = urlunsplit((parts.scheme, host, path, "", ""))
            self._url = httpx.URL(
                urlunsplit((parts.scheme, host, f"{path}/api/v1/query", parts.query, ""))
            )
        except (ValueError, httpx.InvalidURL):
            raise InputError(
                "--prometheus is no URL. Write it like http://localhost:9090, with a password's "
                "special characters percent-encoded."
            ) from None
        if parts.username is not None:
            basic = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        if token and basic:
            raise InputError("there is both a token and a password for Prometheus. Give one.")
        encoded = base64.b64encode(basic.encode()).decode() if basic else ""
        secrets = token, encoded, (basic or "").partition(":")[2], parts.query
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        # Packing a reply takes the server longer than sending it across one machine.
        headers = {"Accept-Encoding": "identity" if parts.hostname in _LOOPBACK else "gzip"}
        headers |= (
            {"Authorization": f"Bearer {token}" if token else f"Basic {encoded}"}
            if token or basic
            else {}
        )
        headers |= {"X-Scope-OrgID": tenant} if tenant else {}
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise InputError(
                "the token or the tenant has a character that no header may. Check it."
            )
        self._client = httpx.Client(headers=headers, timeout=_TIMEOUT)

    def close(self) -> None:
        self._client.close()

    def _said(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join(text.split())[:300]

    def samples(self, selector: str, start_ms: int, end_ms: int) -> Matrix:
        """Those after `start_ms`, up to `end_ms`. A range selector adds none by lookback."""
        form = {"query": f"{selector}[{end_ms - start_ms}ms]", "time": f"{end_ms / 1000:.3f}"}
        waits = iter(_WAITS_S)
        while True:
            try:
                return _matrix(self._ask(form), start_ms)
            except Unavailable as error:
                if error.too_large or (wait_s := next(waits, None)) is None:
                    raise
                time.sleep(wait_s)

    def _ask(self, form: Mapping[str, str]) -> _Reply:
        body = bytearray()
        try:
            with self._client.stream("POST", self._url, data=form) as response:
                for piece in response.iter_bytes():
                    body += piece
                    if len(body) > _MOST_BYTES:
                        raise Unavailable("its reply is over 256 MiB", too_large=True)
        except httpx.HTTPError as error:
            said = self._said(f"{type(error).__name__}: {error}")
            raise Unavailable(said, too_large=isinstance(error, httpx.ReadTimeout)) from None
        status = response.status_code
        try:
            reply = msgspec.json.decode(body, type=_Reply)
        except msgspec.DecodeError:
            reply = _Reply("no JSON")
        if status == httpx.codes.OK and reply.status == "success":
            reply.warnings = list(map(self._said, reply.warnings))
            return reply
        said = f"HTTP {status}" + f", {self._said(reply.error)}" * bool(reply.error)
        large = any(words in reply.error for words in ("too many samples", "timed out", "exceed"))
        if status in _TRANSIENT or large:
            raise Unavailable(said, too_large=large)
        remedy = "Give the address of Prometheus itself, with its path if it has one."
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            remedy = (
                "Set FLOPSIGHT_PROMETHEUS_TOKEN, or FLOPSIGHT_PROMETHEUS_AUTH to user:password."
            )
        elif response.is_redirect:
            remedy = "A redirect is not followed, so give the final address."
        elif reply.error:
            remedy = "Check --mfu-metric and --match."
        elif status == httpx.codes.OK:
            said = "something that is no reply of Prometheus"
        raise InputError(f"{self.shown} answered with {said}. {remedy}")


def _matrix(reply: _Reply, start_ms: int) -> Matrix:
    """All samples are decoded as one flat array, which takes a tenth of the time."""
    series = reply.data.result if reply.data else []
    texts = [bytes(each.values) for each in series]
    sizes = np.array([text.count(b"[") - 1 for text in texts], np.int64)
    flat = b",".join(text for text, size in zip(texts, sizes, strict=True) if size > 0)
    flat = flat.translate(None, b'[]"')
    if b"N" in flat or b"I" in flat:
        for word in (b"NaN", b"+Inf", b"-Inf"):
            flat = flat.replace(word, b"-1")
    try:
        numbers = msgspec.json.decode(b"[%b]" % flat, type=list[float])
        pairs = np.fromiter(numbers, float, len(numbers)).reshape(int(sizes.sum()), 2)
    except (msgspec.DecodeError, ValueError):
        raise Unavailable("its samples cannot be read") from None
    times_ms = np.rint(pairs[:, 0] * 1000).astype(np.int64)
    # Before version 3, a range holds its first moment too.
    if not (kept := times_ms > start_ms).all():
        owner = np.repeat(np.arange(len(sizes)), sizes)
        sizes, times_ms, pairs = (
            np.bincount(owner[kept], minlength=len(sizes)),
            times_ms[kept],
            pairs[kept],
        )
    return Matrix(
        [bytes(each.metric) for each in series], sizes, times_ms, pairs[:, 1], reply.warnings
    )
