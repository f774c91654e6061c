"""`--html` in a real browser."""

import json
import random
import shutil
from pathlib import Path

import pytest
from msgspec import structs
from support import fake_cluster, fake_logs, fake_traces

import flopsight
from flopsight.core.record import EndLine
from flopsight.sources.record import format

GOLDEN = Path(__file__).parents[1] / "golden"
EVIL = '</script><img src=x onerror="document.title=1"><a href="//x.invalid">%{y}&amp;</a>'
LONG_KERNEL = "vectorized_elementwise_kernel<" + "at::native::Functor, " * 30 + "last>"
# The machine's own network is none of the page's.
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def opened(browser, cli, tmp_path):
    """The page of a command, once it is seen to make no request, no error and no overflow."""

    def open_page(*words, width=1200, scheme="light", has_scripts=True):
        cli.text(*words, "--html", path := tmp_path / "page.html")
        assert path.stat().st_size < 10e6
        size = {"width": width, "height": 800}
        page, troubles = (
            context(viewport=size, color_scheme=scheme, java_script_enabled=has_scripts).new_page(),
            [],
        )
        page.on("request", lambda r: r.url == path.as_uri() or troubles.append(r.url))
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda said: said.type == "error" and troubles.append(said.text))
        page.goto(path.as_uri())
        if not has_scripts:
            return page
        if page.locator(".chart").count():
            page.wait_for_selector("body[data-drawn] .chart svg")
        assert troubles == []
        assert page.locator(".chart").count() == page.locator(".chart .plot-container").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    def context(**options):
        contexts.append(browser.new_context(offline=True, **options))
        return contexts[-1]

    contexts = []
    yield open_page
    for each in contexts:
        each.close()


def headings(page):
    return page.locator("h2").all_inner_texts()


def drawn(page, about):
    return page.locator(f'.chart[aria-label^="{about}"]').evaluate("chart => chart.data")


@pytest.fixture
def log(tmp_path):
    steps = fake_logs.steps([30, *[2.5] * 199], pauses={51: 60, 101: 40, 151: 60})
    said = {51: "saving checkpoint at iteration\n", 101: " validation loss at iteration 100 |\n"}
    said[151] = said[51]
    lines = (said.get(each[0], "") + fake_logs.megatron(*each) for each in steps)
    return fake_logs.save(tmp_path, fake_logs.megatron_header() + "".join(lines))


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (360, "dark")])
def test_a_log_with_counters(width, scheme, opened, log, tmp_path):
    dump = "#Entity GPUTL SMACT TENSO SMCLK\nID\nGPU 0 99 0.9 0.42 1700\n"
    page = opened(
        "report",
        log,
        fake_logs.save(tmp_path, dump, "dmon"),
        "--device h100",
        width=width,
        scheme=scheme,
    )
    assert page.locator(".figures dd").first.inner_text() == f"{fake_logs.mfu(2.5):.1%}"
    first = page.locator("header").inner_text()
    assert all(words in first for words in ("989.4 TFLOP/s", "exact FLOP count", "checkpoint-time"))
    assert width < 400 or page.locator("header").bounding_box()["height"] < 700
    wanted = {"Where the peak went", "MFU over time", "Hardware counters", "The model's FLOPs"}
    assert wanted | {"Published peers", "Method"} <= set(headings(page))
    mfu, checkpoints, evaluations = drawn(page, "MFU over time")
    assert mfu["y"][1:] == pytest.approx([fake_logs.mfu(2.5)] * 199)
    assert (checkpoints["hovertext"], evaluations["name"]) == (
        ["checkpoint: 60 s"] * 2,
        "evaluation",
    )
    assert checkpoints["marker"]["symbol"] != evaluations["marker"]["symbol"]
    assert f"(MFU) is {fake_logs.mfu(2.5):.1%} over 199 steady steps" in page.inner_text(
        "blockquote"
    )
    paper = page.locator(".chart").first.evaluate("chart => chart.layout.paper_bgcolor")
    assert paper == {"light": "#ffffff", "dark": "#14181d"}[scheme]


def test_names_stay_text_in_pages_charts_and_the_terminal(opened, cli, tmp_path):
    ranks = [
        fake_traces.simple(rank, 2).kernel(EVIL + "\x1b[2J", 990, 1000, 9) for rank in range(2)
    ]
    (config := tmp_path / "<b>model&.json").write_text('{"model_type": "gpt2"}')
    words = (
        "report",
        *(each.save(tmp_path) for each in ranks),
        "--model",
        config,
        "--tokens 8 --seq-len 8",
    )
    page = opened(*words)
    assert {"Ranks side by side", "Roofline", "Operators"} <= set(headings(page))
    assert "<b>model&" in page.inner_text(".basis")
    assert "</script><img src=x" in page.inner_text("main")
    assert page.locator("main a:not([href^='#']), main img").count() == 0
    assert "\x1b" not in cli.text(*words)

    saved = json.loads((GOLDEN / "bench-1-model.json").read_text())
    saved["workloads"][0]["name"] = "<a href='//x.invalid'>a</a>&amp;"
    page = opened("report", fake_logs.save(tmp_path, json.dumps(saved), "bench.json"))
    assert page.locator(".legendtext").first.text_content() == saved["workloads"][0]["name"]
    assert page.locator("main a").count() == 0


@fake_cluster.needs_prometheus
def test_a_fleet(opened, tmp_path):
    jobs = [
        fake_cluster.Job({"hpc_job": EVIL}, tensor=0.01),
        fake_cluster.Job({"hpc_job": "<i>7</i>"}),
    ]
    with fake_cluster.prometheus(tmp_path) as url:
        fake_cluster.load(url, jobs, 3600)
        page = opened(f"fleet --prometheus {url} --since 1h --until {fake_cluster.END} --price 2")
    assert {"<i>7</i>", EVIL} == set(page.locator(".bar .label").all_inner_texts())
    assert page.locator("main a, main img, .label i, td i").count() == 0


@pytest.mark.parametrize(
    ("words", "heading"),
    [
        ("roofline --model llama-3.1-8b --device h100 --batch 32", "By batch and length"),
        (f"report {GOLDEN}/bench-1-matmul.json", "Matmuls"),
        (f"report {GOLDEN}/bench-1-memory.json", "Memory"),
        (f"report {GOLDEN}/bench-1-model.json", "Saturation"),
        (f"report {GOLDEN}/record-1-watch.jsonl", "Roofline"),
        (f"report {GOLDEN}/record-1-generate.jsonl", "Serving"),
        ("bench matmul --device cpu --dtype fp32 --quick --duration 0.1", "Matmuls"),
    ],
    ids=lambda value: value.rpartition("/")[2],
)
def test_the_other_pages(words, heading, opened, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert heading in headings(opened(words, width=360))


def late_rank_traces(folder):
    """Three steps on four ranks, of which rank 2 comes 300 us late to each all-reduce."""
    for rank in range(4):
        trace, late = fake_traces.Trace(rank, 4), 300 if rank == 2 else 0
        for start in (0, 1000, 2000):
            trace.step(start, start + 1000, start // 1000).mm(start, start + 200, start)
            trace.kernel(LONG_KERNEL, start + 200, start + 600 + late, start + 1)
            trace.kernel(fake_traces.ALL_REDUCE, start + 600 + late, start + 1000, start + 2, 20)
        trace.save(folder)
    return folder


@pytest.mark.parametrize(("width", "scheme"), [(1200, "dark"), (360, "light")])
def test_a_bar_leads_to_its_evidence_without_scripts(width, scheme, opened, tmp_path):
    traces = late_rank_traces(tmp_path / "llama-ddp/traces")
    page = opened("report", traces, fake_traces.PEAK, width=width, scheme=scheme, has_scripts=False)
    assert page.inner_text("h1") == "llama-ddp"
    assert "straggler" in page.inner_text(".leading")
    assert page.locator(".gauge .expected").is_visible()

    # The kernel takes 400 us of each step, and 700 us on one rank of four.
    bar = page.locator("summary.bar", has_text="memory-bound")
    widths = [bar.locator(part).bounding_box()["width"] for part in (".track i", ".track")]
    assert (bar.locator("b").inner_text(), widths[0] / widths[1]) == (
        "47.5%",
        pytest.approx(0.475, abs=0.005),
    )
    page.locator(".leading li", has_text="only move memory").locator("a").click()
    evidence = page.locator("#part-memory-elementwise")
    evidence.locator("summary").click()
    assert LONG_KERNEL in evidence.inner_text()

    page.locator("summary.bar", has_text="slowest rank").click()
    page.locator("#part-comm-wait a").first.click()
    ranks = page.locator(":target .bar")
    assert [one.split("\n")[:2] for one in ranks.all_inner_texts()][2] == [
        "rank 2 (slow)",
        "0.3 ms late",
    ]
    assert ranks.locator(".loss").count() == 1


def test_a_step_can_be_zoomed(opened, tmp_path):
    page = opened("report", late_rank_traces(tmp_path / "run"), fake_traces.PEAK)
    assert "One step of rank 2" in page.inner_text("#timeline")
    lanes = {lane["name"]: (lane["base"], lane["x"]) for lane in drawn(page, "The kernels")}
    assert lanes == {
        "matmul": ([0], [0.2]),
        "memory-bound": ([0.2], [0.7]),
        "collectives": ([0.9], [0.1]),
    }
    chart = page.locator("#timeline .chart")
    for button, shown in (("Zoom in", [0.25, 0.75]), ("Later", [0.5, 1]), ("Whole", [0, 1])):
        page.get_by_role("button", name=button).click()
        assert chart.evaluate("chart => chart.layout.xaxis.range") == pytest.approx(shown)
    box = chart.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 20, steps=3)
    page.mouse.up()
    assert chart.evaluate("chart => chart.layout.xaxis.range") == pytest.approx(
        [0.5, 0.75], abs=0.01
    )


@pytest.mark.parametrize("width", [1200, 360])
def test_a_kernel_on_the_timeline_can_be_read_whole(width, opened, tmp_path):
    page = opened("report", late_rank_traces(tmp_path / "run"), fake_traces.PEAK, width=width)
    plot = page.locator("#timeline .nsewdrag")
    box = plot.bounding_box()
    plot.hover(position={"x": box["width"] / 2, "y": box["height"] / 2}, force=True)
    assert page.inner_text("#timeline .whole-name code") == LONG_KERNEL
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_comparison(opened, log, tmp_path):
    after = fake_logs.save(
        tmp_path,
        fake_logs.megatron_header() + fake_logs.printed(fake_logs.megatron, [30] + [2] * 99),
        "b",
    )
    page = opened("compare", log, after, "--device h100")
    assert page.locator(".figures dd").first.inner_text() == "+25.0%"
    assert "Where it came from" in headings(page)


def test_a_million_steps_on_1024_ranks(opened, fake_time, tmp_path):
    """Each rank's file has the lead's windows, with waits of its own."""
    with flopsight.Meter("llama-3-8b", tmp_path / "one", device="h100", seq_len=512) as meter:
        for step in range(1_000_000):
            fake_time.now += 0.01
            meter.step(tokens=80)
            if step % 5000 == 4999:
                with meter.phase("checkpoint"):
                    fake_time.sleep(5)
    log, draw = format.read_rank(next(tmp_path.glob("one/*/*.jsonl"))), random.Random(0)
    (tmp_path / "all").mkdir()
    for log.rank in range(1024):
        log.world_size, waits = 1024, 0.01 if log.rank == 700 else draw.uniform(0.24, 0.26)
        lines = [structs.replace(each, blocked_s=each.step_s * waits) for each in log.intervals]
        body = b"".join(map(format.encode, [log.basis, *lines, EndLine(end_s=log.end_s)]))
        (tmp_path / f"all/attempt-1.rank-{log.rank}.jsonl").write_bytes(format.header(log) + body)
    page = opened("report", tmp_path / "all")
    assert len(drawn(page, "How late")[0]["x"]) == 1024
    assert "rank 700" in page.locator(".annotation-text").all_text_contents()
    pauses = drawn(page, "MFU over time")[1]["x"]
    assert 50 < len(pauses) <= 100
    assert pauses[-1] > 3


def test_a_file_that_is_no_page_is_not_replaced(cli, log, tmp_path):
    before = log.read_text()
    assert "is not an HTML report" in cli.error("report --html", log, log)
    (mine := tmp_path / "mine.html").write_text("<!doctype html><p>mine")
    assert "is not an HTML report" in cli.error("report", log, "--html", mine)
    for _ in range(2):
        cli.text("report", log, "--device a100 --html", ours := tmp_path / "ours.html")
    # Over 100% on an A100, so there is nothing to paste into a paper.
    assert "<blockquote>" not in ours.read_text()
    assert "cannot write" in cli.error("report", log, "--html", tmp_path / "no/such.html")
    assert "cannot read" in cli.error("report", tmp_path / "none", "--html", tmp_path / "a.html")
    assert (log.read_text(), (tmp_path / "a.html").exists()) == (before, False)
    assert "<td>mlp.c_fc</td>" in flopsight.flops("gpt2").to_html()


@pytest.mark.parametrize("width", [1200, 380])
def test_a_plan_charts_memory_against_speed(width, opened):
    page = opened("plan --model llama-3-8b --device h100 -n 16 --seq-len 8k", width=width)
    assert {"Best layouts", "Memory against speed"} <= set(headings(page))
    assert "best" in {series["name"] for series in drawn(page, "Memory against speed")}
