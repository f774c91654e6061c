"""The guards of the HTTP client, against a server of the test's own."""

import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from flopsight.core.errors import InputError
from flopsight.sources.http_client import HttpClient, parse_address
from flopsight.sources.serving import endpoint
from flopsight.sources.serving.endpoint import MetricsEndpoint, MetricsUnavailable


@pytest.fixture
def server():
    """`replies` has a status, a body and a Location for each path."""
    state = SimpleNamespace(replies={}, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append((self.path, self.headers["Authorization"]))
            status, body, location = state.replies[self.path]
            self.send_response(status)
            self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        state.host = f"127.0.0.1:{http.server_port}"
        yield state
        http.shutdown()


def fetch(url, token=None):
    with closing(MetricsEndpoint(url, token)) as page:
        return page.text()


@pytest.mark.parametrize("url", ["ftp://{}", "http://ops:1/w0rd@{}", "http://{}x", "http:///{}"])
def test_what_is_no_url_is_refused_unquoted(url, server):
    with pytest.raises(InputError, match=r"^refused$"):
        parse_address(url.format(server.host), "refused")


def test_secrets_are_sent_and_never_shown(server):
    url = f"http://ops:w%2Frd@{server.host}/metrics?key=k3y"
    server.replies["/metrics?key=k3y"] = 200, b"up 1", ""
    assert fetch(url) == "up 1"
    assert server.requests == [("/metrics?key=k3y", "Basic b3BzOncvcmQ=")]
    address = parse_address(url, "")
    assert address.public_url("/metrics") == f"http://{server.host}/metrics"
    with closing(HttpClient(address, token="t0ken", timeout=1, refusal="")) as client:
        assert client.redact("w/rd\nb3BzOncvcmQ= key=k3y t0ken") == "*** *** *** ***"
    with pytest.raises(InputError, match="not allowed in an HTTP header"):
        fetch(url, token="two\nlines")


def test_only_a_redirect_that_adds_a_slash_is_followed(server):
    server.replies = {"/metrics": (307, b"", "/metrics/"), "/metrics/": (200, b"up 1", "")}
    assert fetch(server.host) == "up 1"
    server.replies["/metrics"] = 307, b"", "/login"
    with pytest.raises(MetricsUnavailable, match="HTTP 307"):
        fetch(server.host)


def test_a_reply_over_the_limit_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr(endpoint, "_MAX_REPLY_MIB", 1)
    server.replies["/metrics"] = 200, b"x" * (2**20 + 1), ""
    with pytest.raises(MetricsUnavailable, match="over 1 MiB"):
        fetch(server.host)
