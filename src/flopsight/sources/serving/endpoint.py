"""Fetching an inference server's /metrics page."""

from urllib.parse import unquote

import httpx

from flopsight.sources.http_client import HttpClient, RequestFailed, parse_address, read_body

_MAX_REPLY_MIB = 32
_REMEDIES = {
    401: "Set FLOPSIGHT_SERVER_TOKEN to its API key.",
    403: "Set FLOPSIGHT_SERVER_TOKEN to its API key.",
    404: "Check the address. SGLang needs --enable-metrics.",
    501: "Start llama.cpp's server with --metrics.",
}


class MetricsUnavailable(Exception):
    """The server gave no metrics. `remedy` says what the user can do about it."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.remedy = _REMEDIES.get(status, "Check the address, and the server.")


class MetricsEndpoint:
    """A server's metrics page, from the URL of the page, of the server or of its /v1 API.

    `shown` is the page's URL without what may be secret.
    """

    def __init__(self, url: str, token: str | None) -> None:
        url = str(url).strip()
        if "://" not in url:
            url = f"http://{url}"
        address = parse_address(
            url, refusal="the server's address is not a URL. Write it like http://localhost:8000."
        )
        self._path = "/metrics" if address.path.rstrip("/") in ("", "/v1") else address.path
        self.shown = address.public_url(self._path)
        self._client = HttpClient(
            address,
            token=(token or "").strip(),
            timeout=httpx.Timeout(10),
            refusal="the token has a character that is not allowed in an HTTP header. Check it.",
        )

    def close(self) -> None:
        self._client.close()

    def text(self) -> str:
        try:
            with self._client.request("GET", self._path) as response:
                redirect = response.next_request
                if redirect and redirect.url.path == f"{unquote(self._path)}/":
                    # SGLang redirects so. Only the path is taken, so the host stays the user's.
                    self._path += "/"
                    return "" if self._path.endswith("//") else self.text()
                if response.status_code != httpx.codes.OK:
                    raise MetricsUnavailable(f"HTTP {response.status_code}", response.status_code)
                return read_body(response, _MAX_REPLY_MIB).decode(errors="replace")
        except RequestFailed as error:
            raise MetricsUnavailable(error.summary) from None
