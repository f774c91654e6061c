"""A server's /metrics page. No message holds a password or a token."""

from urllib.parse import urlsplit, urlunsplit

import httpx

from flopsight.core.errors import InputError

_MOST_BYTES = 32 * 2**20
_REMEDIES = {
    401: "Set FLOPSIGHT_SERVER_TOKEN to its API key.",
    403: "Set FLOPSIGHT_SERVER_TOKEN to its API key.",
    404: "Check the address. SGLang needs --enable-metrics.",
    501: "Start llama.cpp's server with --metrics.",
}


class Away(Exception):
    def __init__(self, message: str, remedy: str = "Check the address, and the server.") -> None:
        super().__init__(message)
        self.remedy = remedy


class Endpoint:
    """`url` may be the server's own, or its API's."""

    def __init__(self, url: str, token: str | None) -> None:
        text, token = str(url).strip(), (token or "").strip()
        try:
            parts = urlsplit(text if "://" in text else f"http://{text}")
            stray = "@" in parts.path + parts.query + parts.fragment
            if (
                parts.scheme not in ("http", "https")
                or not parts.hostname
                or parts.port == 0
                or stray
            ):
                raise ValueError
            path = parts.path if parts.path.rstrip("/").removesuffix("/v1") else "/metrics"
            self._url = httpx.URL(urlunsplit((parts.scheme, parts.netloc, path, parts.query, "")))
        except (ValueError, httpx.InvalidURL):
            raise InputError("that is no URL. Write it like http://localhost:8000.") from None
        if not (token.isascii() and token.isprintable()):
            raise InputError("the token has a character that no header may. Check it.")
        self.shown = urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], path, "", ""))
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._client = httpx.Client(headers=headers, timeout=10)

    def close(self) -> None:
        self._client.close()

    def text(self) -> str:
        body = bytearray()
        try:
            with self._client.stream("GET", self._url) as response:
                target = response.next_request.url if response.next_request else None
                if target and target.path == f"{self._url.path}/":
                    # SGLang redirects so. Only the path is taken, so the host stays the user's.
                    self._url = self._url.copy_with(path=target.path)
                    return self.text() if not target.path.endswith("//") else ""
                if (status := response.status_code) != httpx.codes.OK:
                    raise Away(f"HTTP {status}", *filter(None, [_REMEDIES.get(status)]))
                for piece in response.iter_bytes():
                    body += piece
                    if len(body) > _MOST_BYTES:
                        raise Away("its reply is over 32 MiB")
        except httpx.HTTPError as error:
            raise Away(type(error).__name__) from None
        return body.decode(errors="replace")
