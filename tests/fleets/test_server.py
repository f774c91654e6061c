"""Credentials, retries and failures, through a proxy of the test's own before a real Prometheus."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs

import pytest
from support import fake_cluster
from support.fake_cluster import END, Job

from flopsight.fleets import prometheus

SECRET = "s3cr3t-w0rd"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with fake_cluster.prometheus(tmp_path_factory.mktemp("fleet")) as url:
        fake_cluster.load(url, [Job({"hpc_job": "7"}, gpus=2)], 7200)
        yield url


@pytest.fixture
def proxy(real, monkeypatch):
    """`refuse` is given each request's number, and may return a status and a body."""
    own = SimpleNamespace(headers=[], queries=[], refuse=lambda number: None)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = self.rfile.read(int(self.headers["Content-Length"]))
            own.headers.append(self.headers)
            own.queries.append(parse_qs(form.decode())["query"][0])
            if not (answer := own.refuse(len(own.headers))):
                kind = {"Content-Type": self.headers["Content-Type"]}
                reply = fake_cluster.client.post(real + self.path, content=form, headers=kind)
                answer = 200, reply.text
            self.send_response(answer[0])
            self.end_headers()
            self.wfile.write(answer[1].encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(prometheus, "_RETRY_WAITS_S", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        own.address = f"127.0.0.1:{server.server_port}"
        own.words = f"fleet --since 2h --until {END} --prometheus http://{own.address}"
        yield own
        server.shutdown()


@fake_cluster.needs_prometheus
@pytest.mark.parametrize("how", ["token", "file", "basic", "url"])
def test_credentials_are_sent_and_never_shown(how, proxy, cli, monkeypatch, tmp_path):
    words, sent = proxy.words, f"Bearer {SECRET}"
    if how == "token":
        monkeypatch.setenv("FLOPSIGHT_PROMETHEUS_TOKEN", SECRET)
    elif how == "file":
        (tmp_path / "token").write_text(SECRET + "\r\n")
        words += f" --token-file {tmp_path}/token"
    else:
        sent = "Basic " + base64.b64encode(f"ops:{SECRET}".encode()).decode()
        if how == "basic":
            monkeypatch.setenv("FLOPSIGHT_PROMETHEUS_AUTH", f"ops:{SECRET}")
        else:
            words = words.replace("//", f"//ops:{SECRET}@")
    printed = cli.text(words) + cli.text(words, "--json --tenant west")
    assert {each["Authorization"] for each in proxy.headers} == {sent}
    assert proxy.headers[-1]["X-Scope-OrgID"] == "west"
    proxy.refuse = lambda _: (401, f'{{"status": "error", "error": "bad {sent} {SECRET}"}}')
    printed += (refusal := cli.error(words))
    assert "FLOPSIGHT_PROMETHEUS_TOKEN" in refusal
    assert SECRET not in printed
    assert sent.split()[1] not in printed


@fake_cluster.needs_prometheus
def test_a_passing_failure_is_tried_again(proxy, cli):
    proxy.refuse = lambda number: (503, "<html>") if number % 3 else None
    result = cli(proxy.words)
    assert (result["partial"], result["gpu_hours"]) == (False, pytest.approx(4))


def failure(status, error):
    return status, json.dumps({"status": "error", "error": error})


@fake_cluster.needs_prometheus
@pytest.mark.parametrize("words", ["", "--match cluster=a"])
def test_a_server_that_takes_exact_names_alone(words, proxy, cli):
    plain = cli(proxy.words, words)
    refusal = failure(400, "=~ is an unsupported matchtype for the __name__ label")
    proxy.refuse = lambda _: refusal if "__name__=~" in proxy.queries[-1] else None
    result = cli(proxy.words, words)
    assert (result["partial"], result["gpu_hours"]) == (False, pytest.approx(4))
    assert result["jobs"] == plain["jobs"]


@fake_cluster.needs_prometheus
@pytest.mark.parametrize("flag", ["maxSamplesPerQuery", "maxSamplesPerSeries"])
def test_victoriametrics_limits_shorten_the_pieces(flag, proxy, cli):
    def refuse(_):
        length_ms = int(proxy.queries[-1].rpartition("[")[2].removesuffix("ms]"))
        return failure(422, f"more than -search.{flag}=9") if length_ms > 1_800_000 else None

    proxy.refuse = refuse
    result = cli(proxy.words)
    assert (result["partial"], result["gpu_hours"]) == (False, pytest.approx(4))


@fake_cluster.needs_prometheus
def test_a_reply_that_says_it_is_partial(proxy, cli):
    empty = json.dumps({"status": "success", "isPartial": True, "data": {"result": []}})
    proxy.refuse = lambda number: (200, empty) if number == 2 else None
    assert cli(proxy.words)["partial"]


@fake_cluster.needs_prometheus
def test_a_server_that_goes_away_leaves_partial_data(proxy, cli):
    """The first piece is ten minutes, in two requests."""
    proxy.refuse = lambda number: (502, "") if number > 2 else None
    result = cli(proxy.words)
    assert (result["partial"], result["codes"]) == (True, ["partial-data"])
    assert result["gpu_hours"] == pytest.approx(2 / 6)
    assert len(proxy.headers) <= 2 + 3 * 3


@fake_cluster.needs_prometheus
@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((500, ""), "no answer"),
        ((200, "<html>"), "not a Prometheus reply"),
        ((302, ""), "redirect"),
    ],
)
def test_what_is_no_prometheus(answer, said, proxy, cli):
    proxy.refuse = lambda _: answer
    assert said in cli.error(proxy.words)
    assert len(proxy.headers) <= 6


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "Give --prometheus"),
        (f"--prometheus ops:{SECRET}@host", "not a URL"),
        (f"--prometheus http://ops:x/{SECRET}@host", "not a URL"),
        ("--prometheus http://x.invalid --since yesterday", "--since"),
        ("--prometheus http://x.invalid --since 401d", "400 days"),
        ("--prometheus http://x.invalid --by a-b", "--by"),
        ("--prometheus http://x.invalid --mfu-metric up{}", "--mfu-metric"),
        ("--prometheus http://x.invalid --match west", "--match"),
        (f"--prometheus http://x.invalid --token-file {SECRET}", "--token-file"),
    ],
)
def test_bad_options_are_refused_before_any_request(words, said, cli):
    message = cli.error("fleet", words)
    assert said in message
    assert SECRET not in message
