"""`heedful report`, with its page driven in headless Chromium."""

# ruff: noqa: RUF001 (the page writes multiplication signs and dashes)

import json
import random
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from conftest import require_module, unavailable

from heedful._tools.cli import main
from heedful._tools.results.records import Key, Measurement, Setting, write

SHORT, LONG = "(2, 16, 1024, 16, 1024, 128)", "(1, 16, 2048, 16, 2048, 128)"
TABS = ["speedup", "throughput", "roofline", "history"]
TAB, ENTER, DOWN = "\ue004", "\ue007", "\ue015"  # as WebDriver names them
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

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def press(self, *keys):
        for key in keys:
            self.browser.switch_to.active_element.send_keys(key)
            self.settle()

    def focused(self):
        return self.browser.execute_script("return document.activeElement.id")

    def is_in_sight(self, selector):
        box = self.collect(selector, "x.getBoundingClientRect().toJSON()")[0]
        return box["top"] >= 0 and box["bottom"] <= self.browser.execute_script(
            "return innerHeight"
        )

    def view(self):
        return dict(parse_qsl(urlsplit(self.browser.current_url).fragment))


@pytest.fixture
def page(browser):
    yield Page(browser)
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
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
    assert page.texts(".figures strong") == [f"{2 ** (1 / 3):.2f}×", "1 / 0", "0", "3.00×"]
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
        ("run38.jsonunconfirmed", "outliers"),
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


def shape(keys):
    return f"(1, 16, {keys}, 16, {keys}, 128)"


def commit(n, time=None, **fields):
    fields = {"commit_rank": (n + 1, 1)} | fields
    return Setting("H100", f"{n:x}" * 40, "main", time or 1000 + n, **fields)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """Eight commits of 40 cases. Ours slows at the seventh; at the last, a rival speeds up, one of
    our results is wrong and one is gone. All of that is in the cases that sort last."""
    folder = tmp_path_factory.mktemp("troubled")
    for n in range(8):
        setting, run = commit(n), []
        for keys in range(1, 41):
            ours = timed(setting, 130 if keys == 40 and n >= 6 else 100, shape=shape(keys))
            if (n, keys) == (7, 38):
                ours = Measurement(ours.key, setting, (), "wrong", "an error of 0.5")
            run += [ours] * ((n, keys) != (7, 36))
            run.append(timed(setting, 50 if n == 7 else 200, "sdpa", shape=shape(keys)))
        write(folder / f"{n}.json", run)
    return build(folder)


def test_what_broke_or_vanished_is_listed_first(page, troubled):
    page.open(troubled, left="5.json")
    assert [(row[1], row[6]) for row in page.rows()[:3]] == [
        (shape(38), "wrongan error of 0.5"), (shape(36), "missing"), (shape(40), "130"),
    ]  # fmt: skip
    page.click("#tab-history")
    assert [(row[0], row[2], row[6]) for row in page.rows()[:3]] == [
        ("77777777", shape(36), "missing"),
        ("77777777", shape(38), "wrongan error of 0.5"),
        ("66666666unconfirmed", shape(40), "100"),
    ]
    assert ("not ok", [7], [0]) in page.traces()
    page.click("#steps a")
    assert (page.view()["left"], page.view()["right"]) == ("5.json", "6.json")
    assert page.rows()[0][1] == shape(40)


def test_the_headline_is_ours_alone(page, troubled):
    page.open(troubled)
    assert page.texts(".figures strong") == ["1.00×", "0 / 0", "2", "0.50×"]
    page.choose("provider", "sdpa")
    assert page.texts(".figures strong") == ["4.00×", "40 / 0", "0"]


def test_throughput_has_a_marked_gap_where_a_result_is_wrong_or_gone(page, troubled):
    page.open(troubled, tab="throughput", provider="heedful")
    _, (_, lengths, rates), marks = page.traces()
    assert [x for x, y in zip(lengths, rates, strict=True) if y is None] == [36, 38]
    assert marks == ("not ok", [36, 38], [0, 0])
    assert len(page.texts(".scatterlayer .js-line")) == 1 + 3
    assert "at 38 keys: wrong: an error of 0.5" in page.find(".panels").text


@pytest.mark.parametrize("width", [320, 800])
def test_nothing_is_cut_off_on_a_small_screen(page, troubled, width):
    page.resize(width, 600)
    for tab in TABS:
        page.open(troubled, tab=tab)
        edges = page.collect("td, select, button, nav a, .plot", "x.getBoundingClientRect().right")
        assert max(edges) <= width
        assert not any(page.collect("html, .scroll", "x.scrollWidth > x.clientWidth"))


@pytest.mark.parametrize("size", [(375, 660), (1300, 700)])
def test_a_click_on_a_row_brings_its_chart_into_sight(page, troubled, size):
    page.resize(*size)
    page.open(troubled)
    page.click("tbody tr:nth-child(45) td:nth-child(3)")
    assert page.view()["tab"] == "history" and page.is_in_sight(".plot")
    for _ in range(2):  # the second click leaves the URL as it is
        page.click("#steps tr:nth-child(30) a.case")
        assert page.is_in_sight(".plot")
    page.open(troubled)
    page.click("#next-below")
    assert page.view()["page"] == "2" and page.is_in_sight("tbody tr")


def test_the_keyboard_keeps_its_place(page, troubled):
    page.resize(1300, 700)
    page.open(troubled)
    page.find("#order").send_keys(DOWN)
    page.settle()
    assert (page.view()["order"], page.focused()) == ("case", "order")
    page.press(TAB, TAB, ENTER, ENTER)
    assert (page.view()["page"], page.focused()) == ("2", "next")
    page.press(*[TAB] * 20)
    source = page.focused()
    page.press(ENTER, TAB)
    assert page.focused() == "case" and page.is_in_sight(".plot")
    page.find("#show-values").send_keys(ENTER)
    page.settle()
    assert page.texts("#values .number") == ["heedful, µs", "sdpa, µs", "100", "50.0"] + [
        "100", "200",
    ] * 7  # fmt: skip
    page.browser.back()
    page.settle()
    assert page.focused() == source and page.is_in_sight(f"#{source}")


def test_an_old_commit_measured_late_takes_its_place(page, tmp_path):
    for n in range(8):
        setting = commit(n, 9999 if n == 4 else None)
        write(tmp_path / f"{n}.json", [timed(setting, 100 if n < 4 else 150)])
    page.open(build(tmp_path), tab="history")
    assert [x[0] for x in page.texts("#right option")] == list("76543210")
    assert [row[0] for row in page.rows()] == ["44444444"]


def test_git_orders_the_files_that_record_no_rank(page, tmp_path, monkeypatch):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
        return subprocess.check_output(command, text=True).strip()

    for folder in ("runs", "code"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "code")
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2020-01-01T00:00:00Z")  # as after a rebase
    git("init")
    for n in range(3):
        git("commit", "--allow-empty", "-m", "A")
        setting = Setting("H100", git("rev-parse", "HEAD") + "-dirty" * (n == 1), "", 9 - n)
        write(tmp_path / f"runs/{n}.json", [timed(setting, n + 1)])
    page.open(build(tmp_path / "runs"), tab="history")
    assert page.traces() == [("heedful", [0, 1, 2], [1, 2, 3])]
    monkeypatch.chdir(tmp_path)
    build(tmp_path / "runs")
    page.browser.refresh()
    assert "For 3 runs, the time of measuring stands in" in page.find("#content").text


@pytest.mark.parametrize("ending", ["", "-dirty"])
def test_the_suites_of_a_commit_are_one_run_and_a_repeat_is_another(page, tmp_path, ending):
    suites = {"prefill": ["causal", "none", "shared"], "decode": ["plain", "shared"]}
    files = [(0, "prefill"), (0, "decode"), (1, "prefill"), (1, "decode"), (1, "prefill")]
    for time, (n, suite) in enumerate(files, 1):
        setting = replace(commit(n, time), commit=str(n) * 40 + ending)
        run = [timed(setting, 100 * (n + 1), variant=x) for x in suites[suite]]
        write(tmp_path / f"{time}.json", run)
    page.open(build(tmp_path), left="2.json", right="4.json")
    assert len(page.texts("#left option")) == 3
    assert [row[7] for row in page.rows()] == ["0.50×"] * 4
    page.open(tmp_path / "page.html")
    assert "missing" not in page.find("tbody").text


def test_a_stored_history_opens_whole(page, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/format-1", tmp_path, dirs_exist_ok=True)
    page.open(build(tmp_path), order="case")
    assert len(page.texts("#left option")) == 2 and len(page.rows()) == 12
    assert not [row for row in page.rows() if "–" in row[5:7]]
    for tab in TABS[1:]:
        page.click(f"#tab-{tab}")
        assert page.traces()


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
    write(tmp_path / "a.json", [timed(Setting(), 1)])
    assert "can be written" in refusal(capsys, tmp_path, tmp_path / "absent" / "page.html")
    (tmp_path / "link.json").symlink_to("absent")
    assert "link.json: expected a regular file" in refusal(capsys, tmp_path, out)


@pytest.mark.parametrize(("files", "size"), [(3, 2**29), (5001, 0)])
def test_too_much_is_refused_unread(capsys, tmp_path, files, size):
    for n in range(files):
        with (tmp_path / f"{n}.json").open("wb") as file:
            file.truncate(size)
    assert "limit of 5000 result files or 1 GiB" in refusal(capsys, tmp_path, tmp_path / "x.html")
