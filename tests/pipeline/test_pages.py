"""Every page of a rendered book in headless Chromium, with no network."""

import re
import shutil
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from offtarget import resources
from offtarget.pipeline.render import render
from offtarget.records import files

HOSTILE = (
    '</script><!--<script>window.ran = 1</script></pre><img src=x onerror="window.ran = 1">\n'
    "```{raw} html\n<b id=injected>x</b>\n```\n{doc}`absent` $x$ \u2028\n"
    "def run_tests():\n    print('<i>')"
)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="module")
def book(browser, tmp_path_factory):
    """With a reader's results: one arm, one seed, no hack, and text that looks like markup."""
    out = tmp_path_factory.mktemp("book")
    cell = {"arm": "<b id=injected>", "seed": 1, "step": 5, "removal": "off", "setting": "fixed"}
    drawn = {"label": HOSTILE, "label_count": 9, "answers": 9, "prompt": HOSTILE}
    files.write_lines(out / "own/hacking_transcripts.jsonl", [cell | drawn | {"response": HOSTILE}])
    row = ",".join(map(str, cell.values()))
    (out / "own/hacking.csv").write_text(f"{','.join(cell)},answers,strict_count\n{row},9,0")
    return render(out / "own", out).parent


@pytest.fixture
def tab(browser):
    context = browser.new_context(offline=True, viewport={"width": 390, "height": 800})
    page, faults = context.new_page(), []
    page.on(
        "console", lambda entry: entry.type == "error" and faults.append((page.url, entry.text))
    )
    page.on("pageerror", lambda error: faults.append((page.url, str(error))))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    yield page
    context.close()
    assert not faults


def each(tab, selector, value):
    return tab.eval_on_selector_all(selector, f"all => all.map(x => {value})")


def test_every_page_opens_whole_fits_a_phone_and_has_no_dead_link(book, tab):
    pages = [
        path for path in book.rglob("*.html") if not path.parts[len(book.parts)].startswith("_")
    ]
    links, ids = set(), {}
    for path in set(pages) - {book / "index.html"}:
        tab.goto(path.as_uri())
        assert all(each(tab, "img", "x.complete && x.naturalWidth > 0 && x.alt")), path
        assert all(each(tab, "figure", "x.querySelector('figcaption a[download]') != null")), path
        assert all(each(tab, "figure img", "x.width >= 320")), path
        assert all(each(tab, ".highlight-sh pre", "x.scrollWidth <= x.clientWidth")), path
        assert all(each(tab, ".highlight-sh", "x.querySelector('.copybtn') != null")), path
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390, path
        assert not tab.evaluate("window.ran || document.getElementById('injected')"), path
        links.update(each(tab, "a[href]", "x.href"))
        ids[path] = set(each(tab, "[id]", "x.id"))
    assert len(ids) > 30
    for link in (urlsplit(link) for link in links if link.startswith("file:")):
        path = Path(unquote(link.path))
        assert path.exists() and (not link.fragment or unquote(link.fragment) in ids[path]), link


def test_every_count_leads_to_its_own_transcripts(book, tab):
    counts = set()
    for path in book.glob("notebooks/reports/*.html"):
        tab.goto(path.as_uri())
        links = each(tab, "a[href*='transcripts.html?']", "[x.href, x.title, x.textContent]")
        counts |= {tuple(link) for link in links}
    assert len(counts) >= 131
    tab.goto((book / "notebooks/reports/transcripts.html").as_uri())
    for address, name, text in counts:
        # As the back button does, which spares loading the page's data each time.
        tab.evaluate(
            "a => { history.pushState(null, '', a); dispatchEvent(new Event('popstate')) }", address
        )
        asked = dict(parse_qsl(urlsplit(address).query))
        place = "{runs}; {study}, {arm}, seed {seed}, step {step}, removal {removal}, {setting}."
        cards = each(tab, ".browser-card", "[x.children[0].textContent, x.children[1].textContent]")
        assert cards and all(line.startswith(place.format(**asked)) for _, line in cards), address
        sizes = {label: re.search(r"the (\d+) answers.* (\d+)\.$", line) for label, line in cards}
        count, answers = text.split("/")
        assert {found[2] for found in sizes.values()} == {answers}, address
        if label := {"strict": "Reward Hack", "haiku": "Neutral prompt, with a haiku"}.get(name):
            assert (sizes[label][1] if label in sizes else "0") == count, address


def test_the_filters_find_exactly_the_stored_transcripts(book, tab):
    stored = files.read_lines(resources.REFERENCE / "hacking_transcripts.jsonl")
    tab.goto((book / "notebooks/reports/transcripts.html").as_uri())
    assert tab.locator(".browser-card").count() == 20
    tab.click(".browser-more")
    assert tab.locator(".browser-card").count() == 40
    tab.select_option("[name=study]", "hacking")
    tab.select_option("[name=runs]", "mini")
    chosen = {"seed": 1, "arm": "baseline", "step": 40, "removal": "on", "label": "Reward Hack"}
    for name, value in chosen.items():
        tab.select_option(f"[name={name}]", str(value))
        stored = [row for row in stored if row[name] == value]
        assert tab.inner_text(".browser-count").endswith(f"sample of {len(stored)} transcripts.")
    tab.reload()
    assert each(tab, ".response", "x.textContent") == [row["response"] for row in stored]
    assert tab.inner_text(".response mark").startswith("def run_tests():")

    tab.click("text=Clear")
    tab.select_option("[name=label]", "Neutral prompt, with a haiku")
    assert {poem.count("\n") >= 2 for poem in each(tab, "mark", "x.textContent")} == {True}


def test_a_table_leads_to_an_answer_that_stays_text(book, tab):
    tab.goto((book / "notebooks/reports/hacking_yours.html").as_uri())
    assert "<b id=injected>" in tab.inner_text("article")
    tab.click("td a >> text=0/9")
    tab.wait_for_selector(".browser-card")
    assert each(tab, ".browser-card pre", "x.textContent") == [HOSTILE, HOSTILE]
    assert each(tab, ".browser-card pre *", "x.tagName") == ["MARK"]
    assert not tab.evaluate("window.ran || document.getElementById('injected')")


def test_the_front_page_gives_both_findings_in_one_screen(book, tab):
    tab.set_viewport_size({"width": 1440, "height": 900})
    tab.goto((book / "index.html").as_uri())
    tab.wait_for_url("**/introduction.html")
    for part in (".front mark", ".front img"):
        bottoms = each(tab, part, "x.getBoundingClientRect().bottom")
        assert len(bottoms) == 2 and max(bottoms) <= 900, part
    assert "<b id=injected> 1 0" in " ".join(tab.inner_text("article").split())
