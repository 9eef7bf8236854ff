"""The report, in a real browser and as Markdown."""

import json
import shlex
from datetime import UTC, datetime, timedelta

import pytest
from markdown_it import MarkdownIt
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import Select

HOSTILE = "</script><img src=x onerror=document.title='taken'> `` [link](https://example.org) @someone $style | <!--"


@pytest.fixture(params=[1280, 360], ids=["desktop", "phone"])
def opened(shardparity, folder, browser, request):
    screen = {"width": request.param, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def open_report(*runs):
        assert shardparity("report", *runs, "--out", "page.html").status == 0
        browser.get((folder / "page.html").as_uri())
        assert browser.get_log("browser") == []
        return browser

    yield open_report
    assert browser.get_log("browser") == []
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def texts(browser, selector):
    return [each.text for each in browser.find_elements("css selector", selector)]


@pytest.mark.slow
def test_three_nights_show_a_fault_as_new_and_then_as_fixed(shardparity, folder, browser, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_for_the_run_file")
    words = [
        "nightly",
        "--history",
        "history",
        "--models",
        "BertModel,BertForMaskedLM",
        "--tp",
        2,
        "--checks",
        "forward",
    ]
    words += ["--parallelizer", "nights:split", "--report", "page.html", "--report", "page.md", "--keep", 2]

    def night(fault_on_b):
        statuses = []
        for label, fault in (("rack-a", ""), ("rack-b", fault_on_b)):
            monkeypatch.setenv("FAULT_IN", fault)
            statuses.append(shardparity(*words, "--hardware", label, "--out", "tonight.json").status)
        browser.get((folder / "page.html").as_uri())
        return statuses, texts(browser, "#changes h3 + p")

    assert night("") == ([0, 0], ["no regression"] * 2)
    assert night("BertModel") == ([0, 1], ["no regression", "✗ regression: 1 new failure"])
    browser.find_element("css selector", "#changes li button").click()
    assert texts(browser, "#results .diagnosis")[0].startswith("diagnosis:")
    command = shlex.split(texts(browser, "#results .command")[0])
    assert command[:5] == ["shardparity", "check", "BertModel", "--tp", "2"]
    assert shardparity(*command[1:]).outcomes == ["mismatch"]
    assert len(texts(browser, "#results svg[aria-label$=layer] circle")) == 5
    assert "### New failure" in (folder / "page.md").read_text()

    assert night("") == ([0, 0], ["no regression", "no regression: 1 fixed"])
    assert len(texts(browser, "#trends section:last-child tbody tr")) == 3
    stored = list((folder / "history").glob("*/*.json"))
    assert len(stored) == 4
    assert not any("hf_not_for" in file.read_text() for file in stored)


def test_the_latest_night_of_each_trend_is_within_its_card(opened, made_up_run):
    browser = opened(*(made_up_run(day, {"Bert": {}}, hardware=rack) for day in (1, 2) for rack in "abc"))
    cards = browser.find_elements("css selector", "#trends section")
    assert len(cards) == 3
    for card in cards:
        chart = card.find_element("css selector", "svg").rect
        assert chart["x"] + chart["width"] < card.rect["x"] + card.rect["width"]


def test_names_and_messages_stay_text(opened, shardparity, folder, made_up_run):
    failure = {"outcome": "error", "message": HOSTILE, "command": HOSTILE, "by_layer": {HOSTILE: 50.0}}
    run = made_up_run(1, {HOSTILE: failure}, hardware=HOSTILE)
    browser = opened(run)
    browser.find_element("css selector", "#grid button").click()
    assert texts(browser, "#grid tbody th") == texts(browser, "#changes h3") == [HOSTILE]
    assert texts(browser, "#results pre") == [HOSTILE] * 2
    assert (browser.title, texts(browser, "img")) == ("shardparity report", [])

    shardparity("report", run, "--out", "page.md")
    pieces = [piece for token in MarkdownIt().parse((folder / "page.md").read_text()) for piece in token.children or ()]
    assert {piece.type for piece in pieces if "example.org" in piece.content} == {"code_inline"}
    assert {piece.type for piece in pieces} == {"text", "code_inline"}


def test_a_large_report_is_drawn_a_page_at_a_time_and_filters(opened, made_up_run):
    results = {f"Model{n}": {"check": ("forward", "training")[n % 2]} for n in range(1000)}
    browser = opened(made_up_run(1, results | {"Worst": {"outcome": "timeout", "message": "a needle"}}))

    assert (len(rows(browser)), rows(browser)[0]) == (100, "Worst")
    browser.find_element("id", "more").click()
    assert len(rows(browser)) == 200
    Select(browser.find_element("id", "check")).select_by_value("training")
    assert texts(browser, "#count") == ["500 of 1001 results"]
    Select(browser.find_element("id", "check")).select_by_value("")
    browser.find_element("id", "search").send_keys("NEEDLE")
    assert rows(browser) == ["Worst"]


def rows(browser):
    return browser.execute_script("return [...document.querySelectorAll('#grid tbody th')].map(th => th.textContent)")


def click(browser, selector):
    browser.find_element("css selector", selector).click()


def changed(run, **fields):
    run.write_text(json.dumps(json.loads(run.read_text()) | fields))
    return run


def days_ago(run, days, **fields):
    return changed(run, started=(datetime.now(UTC) - timedelta(days)).isoformat(), **fields)


FAILURE = {"outcome": "mismatch", "message": "logits differ", "ratio": 900.0, "command": "shardparity check x"}


def test_the_address_holds_the_view(opened, made_up_run):
    browser = opened(made_up_run(1, {"LlamaA": FAILURE, "LlamaB": {}, "Bert": FAILURE}))
    browser.find_element("id", "search").send_keys("llama")
    Select(browser.find_element("id", "state")).select_by_value("fail")
    click(browser, "#grid button")
    link = browser.current_url
    browser.back()
    assert (texts(browser, "#results h3"), rows(browser)) == ([], ["LlamaA"])
    browser.back()
    assert (browser.find_element("id", "state").get_property("value"), rows(browser)) == ("", ["LlamaA", "LlamaB"])
    browser.get("about:blank")
    browser.get(link)
    browser.refresh()
    assert (texts(browser, "#results h3"), texts(browser, "#count")) == (["✗ mismatch forward"], ["1 of 3 results"])


def test_a_case_shows_its_creep_and_why_it_had_failed(opened, made_up_run):
    nights = [(0.9, FAILURE), (2.5, FAILURE), (9.4, {})]
    command = {"command": "shardparity check Creeps"}
    browser = opened(
        *(made_up_run(day, {"Creeps": {"ratio": r} | command, "Mended": m}) for day, (r, m) in enumerate(nights, 1))
    )
    assert texts(browser, "#grid td") == ["↑ 1", "✓ 1"]
    click(browser, "#grid button")
    (shown,) = texts(browser, "#results")
    assert all(each in shown for each in ("creeping up", "2026-03-01", "0.9", "9.4", "limit 10", "check Creeps"))
    click(browser, "#details form button")
    click(browser, "#grid tr:last-child td button")
    assert texts(browser, "#results .why") == ["", "logits differ", "logits differ"]


def test_missing_results_are_no_good_news(opened, made_up_run):
    both = {"Fine": {}, "Broken": FAILURE}
    stopped = days_ago(made_up_run(1, both | {"Broken": {}}, hardware="a"), 26)
    nights = [
        days_ago(made_up_run(1, both, hardware="b"), 2),
        days_ago(made_up_run(2, {"Fine": {}}, hardware="b"), 1, complete=False),
    ]
    browser = opened(stopped, *nights)
    assert texts(browser, "#changes h3 + p") == [
        "✗ no run for 26 days",
        "✗ the last run was cut short; regression: 1 vanished",
    ]
    assert "? 1" in texts(browser, "#grid td")
    assert texts(browser, "#grid thead .fail") == ["no run for 26 days", "the last run was cut short"]
    browser = opened(*nights, days_ago(made_up_run(3, both, hardware="b"), 0))
    assert texts(browser, "#changes h3 + p") == ["no regression: 1 still failing"]
    assert "cut short 0 1 0 1" in texts(browser, "#trends tbody tr")[1]


def test_a_failure_that_has_vanished_stays_in_the_grid_and_the_trend(opened, made_up_run):
    browser = opened(*(made_up_run(day, {"Fine": {}} | ({"Broken": FAILURE} if day == 1 else {})) for day in (1, 2, 3)))
    assert (rows(browser), texts(browser, "#grid td")) == (["Broken", "Fine"], ["? 1", "✓ 1"])
    assert texts(browser, "#trends tbody td:nth-child(3)") == ["1", "1", "0"]
    click(browser, "#grid button")
    assert "last seen failing: mismatch on 2026-03-01" in texts(browser, "#results")[0]


def test_a_label_finds_what_has_it_and_the_page_fits_the_screen(opened, made_up_run):
    results = {"New": FAILURE | {"notes": ["a call was skipped"]}, "Skip": {"outcome": "unsupported"}}
    browser = opened(made_up_run(1, results, hardware="rack-a"), made_up_run(1, {"Far": {}}, hardware="rack-ab" * 9))
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    search = browser.find_element("id", "search")
    for words, found in {"new failure": ["New"], "skipped": ["Skip"], "rack-a": ["New", "Skip"]}.items():
        search.send_keys(Keys.CONTROL, "a")
        search.send_keys(words)
        assert rows(browser) == found, words


def test_search_finds_whatever_the_page_shows(opened, made_up_run):
    wanted = FAILURE | {
        "plan": {"fsdp": 2},
        "check": "training",
        "id": "tiny:Llama/builtin/fsdp2/training/float32/seed0",
    }
    browser = opened(made_up_run(1, {"Llama": wanted, "Bert": {}}))
    search = browser.find_element("id", "search")
    for words in (
        "mismatch",
        "training",
        "fsdp2",
        wanted["id"],
        "Llama, fsdp2, training, float32",
        "test_training[Llama-fsdp2]",
    ):
        search.send_keys(Keys.CONTROL, "a")
        search.send_keys(words)
        assert rows(browser) == ["Llama"], words


def test_a_failure_is_shown_whole_with_its_diagnosis_first(opened, made_up_run):
    failure = FAILURE | {"details": "a frame\n" * 30_000 + "KeyError: the end", "by_layer": {"a 0": 1.0, "a 1": None}}
    failure |= {"diagnosis": {"module": "model.norm", "message": "it begins in model.norm"}}
    browser = opened(made_up_run(1, {"A": failure, "B": failure}))
    assert texts(browser, "#changes li button") == ["2 that begin in model.norm"]
    click(browser, "#changes li button")
    first, text = browser.execute_script(
        "return [...document.querySelectorAll('#results :is(.diagnosis, .text)')].map(each => each.textContent)"
    )[:2]
    assert (first, text.endswith("KeyError: the end"), "left out" in text) == (
        "diagnosis: it begins in model.norm",
        True,
        True,
    )
    assert len(browser.find_elements("css selector", "#results text.over")) == 2
    assert min(each.rect["height"] for each in browser.find_elements("css selector", "#results text")) >= 12
    click(browser, "#results .copy")
    assert browser.execute_script("return String(getSelection())").strip() == FAILURE["command"]


def test_a_long_grid_keeps_its_names_and_is_one_tab_stop(opened, made_up_run):
    results = {f"{n} {p}": {"model": f"Model{n:03}", "plan": {"pp": p}} for n in range(200) for p in range(2, 30)}
    browser = opened(made_up_run(1, results))
    browser.find_element("id", "hardware").send_keys(Keys.TAB)
    browser.switch_to.active_element.send_keys(Keys.ARROW_DOWN, Keys.ARROW_RIGHT)
    assert browser.switch_to.active_element.accessible_name.startswith("Model001, pp11")
    browser.switch_to.active_element.send_keys(Keys.TAB)
    browser.switch_to.active_element.send_keys(Keys.ENTER)
    assert browser.switch_to.active_element.accessible_name.startswith("Model100")
    gaps = browser.execute_script("""
        const frame = document.getElementById("window"), box = (each) => each.getBoundingClientRect();
        frame.scrollTo(400, 2000);
        const heading = box(frame.querySelector("thead")), name = box(frame.querySelector("tbody th"));
        return [heading.top - box(frame).top, name.left - box(frame).left];
    """)
    assert gaps == [0, 0]


def test_an_audit_has_its_stages_by_step_and_a_picture_of_the_label_weights(opened, made_up_run):
    steps = [{"step": n, "outcome": "mismatch", "label_weights": [[0.5], [1.5]]} for n in (1, 2)]
    audit = {"source": "audit", "model": "Net", "ran": {"wrappers": "DDP"}}
    stages = {"data": audit | {"check": "data"}, "objective": audit | FAILURE | {"check": "objective", "steps": steps}}
    browser = opened(made_up_run(1, stages))
    assert texts(browser, "#audits th") == ["Stage", "Outcome", "Step 1", "Step 2"]
    light, heavy = (each.rect["width"] for each in browser.find_elements("css selector", "#audits rect"))
    assert heavy == pytest.approx(3 * light, abs=2)


def test_the_page_follows_the_colour_scheme(opened, made_up_run):
    browser, backgrounds = opened(made_up_run(1, {"M": {}})), []
    for scheme in ("dark", "light"):
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        backgrounds.append(browser.find_element("tag name", "body").value_of_css_property("background-color"))
    assert backgrounds == ["rgba(20, 23, 28, 1)", "rgba(255, 255, 255, 1)"]


def test_a_report_never_replaces_a_run_file(shardparity, made_up_run):
    run = made_up_run(1, {"M": {}})
    assert "end it in .html or .md" in shardparity("report", run, "--out", run).err


@pytest.mark.parametrize("name", ["NOTES.md", "index.html"])
def test_only_a_report_is_overwritten(shardparity, folder, made_up_run, name):
    run = made_up_run(1, {"a": {}})
    assert [shardparity("report", run, "--out", name).status for _ in range(2)] == [0, 0]
    (folder / name).write_text(notes := "# Notes\n\n## shardparity on `rack-a`\n")
    for call in (("report", run, "--out", name), ("nightly", "--history", "runs", "--report", name)):
        refused = shardparity(*call)
        assert (refused.status, "is not a report" in refused.err, (folder / name).read_text()) == (2, True, notes)
