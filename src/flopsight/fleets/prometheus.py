"""Fetching raw samples from Prometheus' HTTP API."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import httpx
import msgspec
import numpy as np

from flopsight.core.arrays import Floats, Ints
from flopsight.core.errors import InputError
from flopsight.sources.http_client import HttpClient, RequestFailed, parse_address, read_body

_RETRY_WAITS_S = (0.5, 1.5)
_TIMEOUT = httpx.Timeout(130, connect=5)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# Only the words of a server's error tell that a query asked for too much. VictoriaMetrics names
# its flag, -search.maxSamplesPerQuery or -search.maxSamplesPerSeries.
_TOO_LARGE = ("too many samples", "timed out", "exceed", "-search.maxSamples")
_REFUSED_QUERY_STATUSES = (400, 422, 501)
_MAX_REPLY_MIB = 256
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class RangeSamples(NamedTuple):
    """The samples of several series, end to end.

    For each series, `labels` has its labels as JSON, and `sizes` its number of samples.
    """

    labels: list[bytes]
    sizes: Ints
    times_ms: Ints
    values: Floats
    warnings: list[str]


def join_samples(parts: Sequence[RangeSamples]) -> RangeSamples:
    return RangeSamples(
        labels=[labels for part in parts for labels in part.labels],
        sizes=np.concatenate([part.sizes for part in parts]),
        times_ms=np.concatenate([part.times_ms for part in parts]),
        values=np.concatenate([part.values for part in parts]),
        warnings=[warning for part in parts for warning in part.warnings],
    )


class QueryRefused(InputError):
    """The server does not take a query as it is written."""


class _ReplySeries(msgspec.Struct):
    metric: msgspec.Raw
    values: msgspec.Raw = msgspec.Raw(b"[]")


class _ReplyData(msgspec.Struct):
    result: list[_ReplySeries] = []


class _QueryReply(msgspec.Struct):
    status: str
    data: _ReplyData | None = None
    error: str = ""
    warnings: list[str] = []
    # A cluster of VictoriaMetrics answers with what it has when a storage node is down.
    is_partial: bool = msgspec.field(default=False, name="isPartial")


def promql_string(value: str) -> str:
    """A label's value as a PromQL string, whose escapes are JSON's."""
    return msgspec.json.encode(value).decode()


class PrometheusServer:
    """A Prometheus server. `shown` is its URL without what may be secret.

    `basic` is a login as `user:password`, which one in the URL overrides.
    """

    def __init__(self, url: str, token: str | None, basic: str | None, tenant: str | None) -> None:
        address = parse_address(
            url.strip(),
            refusal="--prometheus is not a URL. Write it like http://localhost:9090, with a "
            "password's special characters percent-encoded.",
        )
        address = replace(address, login=address.login or basic)
        if token and address.login:
            raise InputError("there is both a token and a password for Prometheus. Give one.")
        root = address.path.rstrip("/")
        for page in ("/graph", "/vmui", "/api/v1"):
            root = root.removesuffix(page)
        self.shown = address.public_url(root)
        self._query_path = f"{root}/api/v1/query"
        # Compressing a reply takes the server longer than sending it across one machine.
        headers = {"Accept-Encoding": "identity" if address.hostname in _LOOPBACK else "gzip"}
        if tenant:
            headers["X-Scope-OrgID"] = tenant
        self._client = HttpClient(
            address,
            token=token,
            headers=headers,
            timeout=_TIMEOUT,
            refusal="the token or the tenant has a character that is not allowed in an HTTP "
            "header. Check it.",
        )

    def close(self) -> None:
        self._client.close()

    def samples(self, selector: str, start_ms: int, end_ms: int) -> RangeSamples:
        """The samples after `start_ms`, up to `end_ms`. A range selector adds none by lookback."""
        form = {"query": f"{selector}[{end_ms - start_ms}ms]", "time": f"{end_ms / 1000:.3f}"}
        for wait_s in _RETRY_WAITS_S:
            try:
                return _decode_samples(self._query(form), start_ms)
            except RequestFailed as error:
                if error.too_large:
                    raise
                time.sleep(wait_s)
        return _decode_samples(self._query(form), start_ms)

    def _query(self, form: Mapping[str, str]) -> _QueryReply:
        with self._client.request("POST", self._query_path, form) as response:
            body = read_body(response, _MAX_REPLY_MIB)
        reply = _QueryReply(status="no JSON")
        with suppress(msgspec.DecodeError):
            reply = msgspec.json.decode(body, type=_QueryReply)
        if response.status_code != httpx.codes.OK or reply.status != "success":
            raise self._failure(response, reply.error)
        reply.warnings = [self._client.redact(warning) for warning in reply.warnings]
        if reply.is_partial:
            reply.warnings.append("its reply is partial")
        return reply

    def _failure(self, response: httpx.Response, error: str) -> RequestFailed | InputError:
        """A `RequestFailed` if another try may succeed, and else an error for the user."""
        status = response.status_code
        answer = f"HTTP {status}"
        if error:
            answer += f", {self._client.redact(error)}"
        too_large = any(words in error for words in _TOO_LARGE)
        if status in _TRANSIENT_STATUSES or too_large:
            return RequestFailed(answer, too_large=too_large, status=status)
        remedy = "Give the address of Prometheus itself, with its path if it has one."
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            remedy = (
                "Set FLOPSIGHT_PROMETHEUS_TOKEN, or FLOPSIGHT_PROMETHEUS_AUTH to user:password."
            )
        elif response.is_redirect:
            remedy = "A redirect is not followed, so give the final address."
        elif error:
            remedy = "Check --mfu-metric and --match."
        elif status == httpx.codes.OK:
            answer = "something that is not a Prometheus reply"
        kind = QueryRefused if status in _REFUSED_QUERY_STATUSES else InputError
        return kind(f"{self.shown} answered with {answer}. {remedy}")


def _decode_samples(reply: _QueryReply, start_ms: int) -> RangeSamples:
    """All samples are decoded as one flat array, which takes a tenth of the time."""
    all_series = reply.data.result if reply.data else []
    # A series' values are written as [[time, "value"], ...].
    texts = [bytes(series.values) for series in all_series]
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
        raise RequestFailed("its samples cannot be read") from None
    times_ms = np.rint(pairs[:, 0] * 1000).astype(np.int64)
    values = pairs[:, 1]
    # Before version 3, a range holds its first moment too.
    in_range = times_ms > start_ms
    if not in_range.all():
        series_index = np.repeat(np.arange(len(sizes)), sizes)
        sizes = np.bincount(series_index[in_range], minlength=len(sizes))
        times_ms, values = times_ms[in_range], values[in_range]
    labels = [bytes(series.metric) for series in all_series]
    return RangeSamples(labels, sizes, times_ms, values, reply.warnings)
