"""The report, in a real browser and as Markdown."""

import pytest
from markdown_it import MarkdownIt
from selenium.webdriver.support.ui import Select

HOSTILE = "</script><img src=x onerror=document.title='taken'> `` [link](https://example.org) @someone $style | <!--"


@pytest.fixture
def opened(shardparity, folder, browser):
    def open_report(*runs):
        assert shardparity("report", *runs, "--out", "page.html").status == 0
        browser.get((folder / "page.html").as_uri())
        assert browser.get_log("browser") == []
        return browser

    return open_report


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
    shown = texts(browser, "#results pre")
    assert "diagnosis:" in shown[0]
    assert shown[1].startswith("shardparity check BertModel --tp 2")
    assert len(texts(browser, "#results circle")) == 5
    assert "### New failure" in (folder / "page.md").read_text()

    assert night("") == ([0, 0], ["no regression", "no regression: 1 fixed"])
    assert len(texts(browser, "#trends section:last-child tbody tr")) == 3
    stored = list((folder / "history").glob("*/*.json"))
    assert len(stored) == 4
    assert not any("hf_not_for" in file.read_text() for file in stored)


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

    def rows():
        return browser.execute_script(
            "return [...document.querySelectorAll('#grid tbody th')].map(each => each.textContent)"
        )

    assert (len(rows()), rows()[0]) == (100, "Worst")
    browser.find_element("id", "more").click()
    assert len(rows()) == 200
    Select(browser.find_element("id", "check")).select_by_value("training")
    assert texts(browser, "#count") == ["500 of 1001 results"]
    Select(browser.find_element("id", "check")).select_by_value("")
    browser.find_element("id", "search").send_keys("NEEDLE")
    assert rows() == ["Worst"]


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
