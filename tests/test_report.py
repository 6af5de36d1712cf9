"""`heedful report`, with its page driven in headless Chromium."""

# ruff: noqa: RUF001 (the page writes multiplication signs and dashes)

import json
import random
import shutil
from dataclasses import replace
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from conftest import require_module, unavailable

from heedful._cli import main
from heedful._results.records import Key, Measurement, Setting, write

SHORT, LONG = "(2, 16, 1024, 16, 1024, 128)", "(1, 16, 2048, 16, 2048, 128)"
TABS = ["speedup", "throughput", "roofline", "history"]
HOSTILE = '</script><!--<img src=x onerror="window.hit=1"><a href="#x">a</a><b>&amp;%{x}$data'


@pytest.fixture(autouse=True, scope="module")
def _bench_extra():
    require_module("plotly")
    require_module("scipy")


def timed(setting, latency, provider="heedful", variant="causal", shape=SHORT, **others):
    key = Key(
        provider, variant, shape, others.get("dtype", "bfloat16"),
        others.get("metric", "forward latency"),
    )  # fmt: skip
    return Measurement(key, setting, (latency * 9, latency, latency / 2), flops=4e10, bytes=2e8)


def build(folder):
    out = folder / "page.html"
    assert main(["report", str(folder), "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    """Twelve runs, in which a new driver halves one latency at the seventh; and another device."""
    folder = tmp_path_factory.mktemp("runs")
    for n in range(12):
        versions = {"torch": "2.11", "driver": "570" if n < 6 else "580"}
        setting = Setting("H100", f"{n:x}" * 40, "main", 1000 + n, versions, 2e12, 8e14)
        measurements = [
            timed(setting, 200 if n < 6 else 100),
            timed(setting, 900 if n == 3 else 300, "sdpa"),
            replace(timed(setting, 1, "flex"), status="wrong", reason="error of 0.5"),
            timed(setting, 80, shape=LONG),
            timed(setting, 500, variant="alibi", dtype="float16", metric="backward latency"),
            timed(setting, 7, metric="host time"),
        ]
        write(folder / f"{20 - n}.json", measurements)  # names run against time
    (folder / "other").mkdir()
    write(folder / "other" / "a100.JSON", [timed(Setting("A100", "f" * 40, "main", 5), 640)])
    return build(folder)


@pytest.fixture(scope="module")
def browser():
    require_module("selenium")
    from selenium import webdriver

    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        unavailable("chromium", "chromium and chromedriver are not both on the path")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for argument in ["--headless", "--no-sandbox", "--disable-dev-shm-usage"]:
        options.add_argument(argument)
    options.add_argument("--window-size=1300,1100")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser):
        self.browser = browser

    def settle(self):
        """The page is drawn on an event that follows the change of the hash."""
        self.browser.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")

    def open(self, path, **view):
        self.browser.get(f"{path.as_uri()}#{urlencode(view)}")
        self.settle()

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def click(self, selector):
        self.find(selector).click()
        self.settle()

    def choose(self, name, start):
        index = [x.startswith(start) for x in self.texts(f"#{name} option")].index(True)
        self.click(f"#{name} option:nth-child({index + 1})")

    def collect(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map(x => {expression})"
        return self.browser.execute_script(script, selector)

    def texts(self, selector):
        return self.collect(selector, "x.textContent")

    def rows(self):
        return self.collect("tbody tr", "[...x.cells].map(cell => cell.textContent)")

    def traces(self):
        plots = self.collect(".plot", "x.data.map(trace => [trace.name, trace.x, trace.y])")
        return [tuple(trace) for plot in plots for trace in plot if trace[1]]

    def view(self):
        return dict(parse_qsl(urlsplit(self.browser.current_url).fragment))


@pytest.fixture
def page(browser):
    yield Page(browser)
    # This also shows that nothing is fetched: the page's policy logs each attempt.
    assert browser.get_log("browser") == []


def test_table_compares_the_chosen_runs_and_baseline(page, dashboard):
    page.open(dashboard)
    assert [x[:8] for x in page.texts(".runs option:checked")] == ["aaaaaaaa", "bbbbbbbb"]
    page.choose("left", "00000000")
    assert [row[4:] for row in page.rows() if row[:2] == ["causal", SHORT]] == [
        ["flex", "wrongerror of 0.5", "wrongerror of 0.5", "–", "–", "–"],
        ["heedfulfastest", "200", "100", "2.00×", "3.00×", "400"],
        ["sdpa", "300", "300", "1.00×", "baseline", "133"],
    ]
    assert page.texts(".figures strong") == [f"{2**0.25:.2f}×", "1 / 0", "1", "3.00×"]
    page.click("#swap")
    page.choose("order", "Largest slowdown")
    assert page.rows()[0][4:9] == ["heedfulfastest", "100", "200", "0.50×", "1.50×"]
    page.choose("baseline", "flex")
    assert {row[8] for row in page.rows()} == {"–", "baseline"}


@pytest.mark.parametrize(
    ("name", "value", "latencies"),
    [
        ("provider", "sdpa", ["300"]),
        ("variant", "alibi", ["500"]),
        ("dtype", "float16", ["500"]),
        ("pass", "backward", ["500"]),
        ("device", "A100", ["640"]),
    ],
)
def test_filters(page, dashboard, name, value, latencies):
    page.open(dashboard)
    page.choose(name, value)
    assert [row[6] for row in page.rows()] == latencies
    assert page.view()[name] == value


def test_devices_are_never_compared(page, dashboard):
    page.open(dashboard, device="A100", left="20.json", right="other/a100.JSON")
    assert len(page.texts("#left option")) == 1
    assert [row[5:9] for row in page.rows()] == [["640", "640", "–", "baseline"]]


def test_reload_and_back_restore_the_view(page, dashboard):
    page.open(dashboard)
    page.choose("right", "33333333")
    page.choose("provider", "sdpa")
    table = page.rows()
    assert table[0][6] == "900"
    page.click("tbody a")
    controls, traces = page.texts("option:checked"), page.traces()
    page.browser.execute_script(
        "Plotly.relayout(arguments[0], 'xaxis.range', [2, 5])", page.find(".plot")
    )
    page.settle()
    page.browser.refresh()
    page.settle()
    assert (page.texts("option:checked"), page.traces()) == (controls, traces)
    assert page.collect(".plot", "x.layout.xaxis.range") == [[2, 5]]
    page.browser.back()
    page.settle()
    assert page.rows() == table


def test_stale_and_empty_views(page, dashboard):
    page.open(dashboard, tab="__proto__", left="gone", order="x", page="99", zoom="1,x")
    assert len(page.rows()) == 5
    for tab in TABS:
        page.open(dashboard, tab=tab, provider="sdpa", variant="alibi")
        assert page.texts("#content") == ["No measurement matches these filters."]


def test_throughput_and_roofline(page, dashboard):
    page.open(dashboard, tab="throughput", left="20.json", variant="causal", provider="heedful")
    assert page.traces() == [
        ("heedful", [1024, 2048], [200, 500]),
        ("heedful", [1024, 2048], [400, 500]),
    ]
    page.click("#tab-roofline")
    assert page.traces() == [
        ("heedful", [200, 200], [500, 400]),
        ("copy, 2,000 GB/s", [100, 400], [200, 800]),
        ("matrix product, 800 TFLOP/s", [400, 800], [800, 800]),
    ]


def test_history_marks_the_step_and_the_version_but_not_the_outlier(page, dashboard):
    page.open(dashboard, tab="history")
    case = ["causal", SHORT, "bfloat16", "forward", "heedful"]
    assert page.rows() == [["66666666", *case, "200", "100", "2.00×", "driver 570 → 580"]]
    assert ("heedful", list(range(12)), [200] * 6 + [100] * 6) in page.traces()
    assert ("steps", [6], [100]) in page.traces()
    assert ("not ok", list(range(12)), [0] * 12) in page.traces()
    assert page.texts(".annotation-text") == ["driver 570 → 580"]


def test_steps_in_noise(page, tmp_path):
    levels = {
        "flat": [1] * 40,
        "outliers": [2, 2] + [1] * 15 + [0.5] + [1] * 20 + [3, 3],
        "step": [1] * 18 + [2, 1] + [1.15] * 20,
        "reverted": [1] * 10 + [1.3] * 4 + [1] * 26,
    }
    noise = random.Random(0)
    for n in range(40):
        run = [
            timed(Setting(), 100 * x[n] * noise.gauss(1, 0.02), name) for name, x in levels.items()
        ]
        write(tmp_path / f"run{n}.json", run)
    page.open(build(tmp_path), tab="history")
    assert [(row[0], row[5]) for row in page.rows()] == [
        ("run20.json", "step"), ("run14.json", "reverted"), ("run10.json", "reverted"),
    ]  # fmt: skip


def test_pytorch_files_and_paging(page, tmp_path):
    for name, latency in [("nightly10.json", 50.0), ("nightly9.json", 100.0)]:
        records = [
            {
                "benchmark": {"dtype": "torch.float16", "extra_info": {"shape": f"size {n}"}},
                "model": {"name": "fav2"},
                "metric": {"name": "forward latency", "benchmark_values": [latency * n]},
            }
            for n in range(60)
        ]
        (tmp_path / name).write_text(json.dumps(records))
    page.open(build(tmp_path))
    assert page.texts(".runs option:checked") == ["nightly9.json", "nightly10.json"]
    assert len(page.rows()) == 50
    assert page.rows()[0][6] == "faileda latency of zero"
    page.click("#next")
    assert page.view()["page"] == "2"
    assert page.rows()[0][4:] == ["flash", "5,000", "2,500", "2.00×", "baseline", "–"]
    for tab in ["throughput", "roofline"]:
        page.click(f"#tab-{tab}")
        assert "needs FLOP" in page.find(".empty").text


def test_names_stay_text(page, tmp_path):
    for n in range(2):
        setting = Setting(HOSTILE, HOSTILE, HOSTILE, 10 ** (20 * n), {HOSTILE: f"<i>{n}"})
        good = timed(setting, 10, HOSTILE, HOSTILE, dtype=HOSTILE)
        bad = timed(setting, 10, "__proto__", "\ud800", HOSTILE)
        write(tmp_path / f"<b>&#{n}.json", [good, replace(bad, status=HOSTILE, reason=HOSTILE)])
    page.open(build(tmp_path))
    page.choose("provider", "__proto__")
    assert page.texts("tbody .badge, tbody .note, tbody a") == [HOSTILE] * 5
    page.choose("provider", HOSTILE)
    for tab in TABS[1:]:
        page.click(f"#tab-{tab}")
        assert page.texts(".legendtext") == [HOSTILE]
        hover = "Plotly.Fx.hover(arguments[0], [{curveNumber: 0, pointNumber: 0}])"
        page.browser.execute_script(hover, page.find(".plot"))
        assert page.texts(".hovertext .line")[0] == HOSTILE
        assert page.texts("img, b, i, svg a") == []
    assert page.texts(".annotation-text") == [f"{HOSTILE} <i>0 → <i>1"]
    assert page.browser.execute_script("return window.hit") is None


def refusal(capsys, folder, out):
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(folder), "--out", str(out)])
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "holds no result files"),
        ("[{", "run.json: not JSON"),
        ('[{"metric": 3}]', "run.json: record 1: metric"),
        ('{"metric": {"name": "size", "benchmark_values": [1]}}', "no file holds a forward"),
    ],
)
def test_bad_input_leaves_the_old_page(capsys, tmp_path, content, message):
    out = tmp_path / "page.html"
    out.write_text("old")
    if content:
        (tmp_path / "run.json").write_text(content)
    assert message in refusal(capsys, tmp_path, out)
    assert out.read_text() == "old"


def test_the_files_that_macos_adds_are_skipped(tmp_path):
    write(tmp_path / "a.json", [timed(Setting(), 1)])
    alone = build(tmp_path).read_bytes()
    (tmp_path / "._a.json").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X")
    assert build(tmp_path).read_bytes() == alone


def test_bad_paths(capsys, tmp_path):
    out = tmp_path / "page.html"
    assert "absent: No such file" in refusal(capsys, tmp_path / "absent", out)
    assert "can be written" in refusal(capsys, tmp_path, tmp_path / "absent" / "page.html")
    (tmp_path / "link.json").symlink_to("absent")
    assert "link.json: expected a regular file" in refusal(capsys, tmp_path, out)


@pytest.mark.parametrize(("files", "size"), [(3, 2**29), (5001, 0)])
def test_too_much_is_refused_unread(capsys, tmp_path, files, size):
    for n in range(files):
        with (tmp_path / f"{n}.json").open("wb") as file:
            file.truncate(size)
    assert "limit of 5000 result files or 1 GiB" in refusal(capsys, tmp_path, tmp_path / "x.html")
