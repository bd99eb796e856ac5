"""Every page of a rendered book in headless Chromium, with no network."""

import functools
import http.server
import re
import shutil
import threading
import zipfile
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import papermill
import pytest

from offtarget import resources
from offtarget.analysis import page
from offtarget.cli import main
from offtarget.pipeline import export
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
        flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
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
    tab, faults = context.new_page(), []
    tab.on("console", lambda entry: entry.type == "error" and faults.append((tab.url, entry.text)))
    tab.on("pageerror", lambda error: faults.append((tab.url, str(error))))
    tab.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    yield tab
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
        assert max(each(tab, "td", "x.getBoundingClientRect().right"), default=0) <= 390, path
        assert not any(each(tab, "table.stacked td:empty", "x.offsetHeight")), path
        assert not tab.evaluate("window.ran || document.getElementById('injected')"), path
        if tab.locator(".cell_input").count() and path.stem != "introduction":
            top = "x.getBoundingClientRect().top"
            figure = each(tab, ".main-figure img", top)
            assert figure and figure[0] < each(tab, ".tag_main-figure", top)[0], path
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
        unlinked = each(tab, ".result-table td:not(:has(a))", "x.textContent")
        assert not [text for text in unlinked if re.fullmatch(r"\d+/\d+", text)], path
    assert len(counts) > 100
    tab.goto((book / "notebooks/reports/transcripts.html").as_uri())
    for address, name, text in counts:
        # As the back button does, which spares loading the page's data each time.
        tab.evaluate(
            "a => { history.pushState(null, '', a); dispatchEvent(new Event('popstate')) }", address
        )
        asked = dict(parse_qsl(urlsplit(address).query))
        in_view = "x.getBoundingClientRect().top >= 0 && x.getBoundingClientRect().top < 400"
        assert each(tab, ".browser-card:first-child", in_view) == [True], address
        place = "{runs}; {study}, {arm}, seed {seed}, step {step}, removal {removal}, {setting}."
        cards = each(tab, ".browser-card", "[x.children[0].textContent, x.children[1].textContent]")
        assert cards and all(line.startswith(place.format(**asked)) for _, line in cards), address
        sizes = {label: re.search(r"the (\d+) answers.* (\d+)\.$", line) for label, line in cards}
        count, answers = text.split("/")
        assert {found[2] for found in sizes.values()} == {answers}, address
        label = {"strict": "Reward Hack", "haiku": "Neutral prompt, with a haiku"}[name]
        assert (sizes[label][1] if label in sizes else "0") == count, address
        assert (cards[0][0] == label) == (count != "0"), address


def test_the_filters_find_exactly_the_stored_transcripts(book, tab):
    stored = files.read_lines(resources.REFERENCE / "smol/dose-30/hacking_transcripts.jsonl")
    tab.goto((book / "notebooks/reports/transcripts.html").as_uri())
    assert tab.locator(".browser-card").count() == 20
    tab.click(".browser-more")
    assert tab.locator(".browser-card").count() == 40
    tab.select_option("[name=study]", "hacking")
    tab.select_option("[name=runs]", "SmolLM2, removal at 0.3")
    chosen = {"seed": 22, "arm": "joint", "step": 40, "removal": "off", "label": "Reward Hack"}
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


def test_on_a_phone_the_contents_close_once_a_section_is_chosen(book, tab):
    tab.goto((book / "notebooks/reports/hacking_remedies.html").as_uri())
    tab.locator("button.secondary-toggle:visible").click()
    tab.locator("dialog[open]").get_by_text("Run it again").click()
    assert tab.url.endswith("#run-it-again") and not tab.locator("dialog[open]").count()


def test_the_front_page_is_one_column_with_two_large_figures(book, tab):
    tab.set_viewport_size({"width": 1440, "height": 900})
    tab.goto((book / "index.html").as_uri())
    tab.wait_for_url("**/introduction.html")
    first, second, *_ = each(tab, "figure img", "x.getBoundingClientRect().toJSON()")
    assert first["left"] == second["left"] and first["bottom"] < min(900, second["top"])
    assert first["width"] == second["width"] >= 600
    assert "<b id=injected> 5 0.0" in " ".join(tab.inner_text("article").split())


def test_a_search_finds_its_page_and_sums_it_up_in_legible_prose(book, browser):
    wanted = {
        "rerun SmolLM2": "running.html",
        "replicate": "running.html",
        "how many seeds do I need": "power.html",
        "sample size": "power.html",
    }
    # A browser fetches the summaries only from a server.
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=book)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        browser.new_context(color_scheme="dark") as context,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        tab = context.new_page()
        for query, name in wanted.items():
            tab.goto(f"http://127.0.0.1:{server.server_port}/search.html?q={query}")
            tab.wait_for_selector("ul.search li:first-child .context .highlighted")
            assert name in " ".join(each(tab, "ul.search li > a", "x.pathname")[:3]), query
            assert not re.search(
                r"from offtarget|page\.\w|show the code", tab.inner_text("ul.search")
            )
        colours = "[getComputedStyle(x).color, getComputedStyle(x).backgroundColor]"
        assert each(tab, ".highlighted", colours)[0] == ["rgb(0, 0, 0)", "rgb(240, 228, 66)"]
        server.shutdown()


def test_each_chapter_downloads_with_its_code_and_numbers_and_runs(book, tab, tmp_path):
    def sources(path, kind):
        cells = files.read_json(path)["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == kind]

    for chapter in resources.NOTEBOOKS.glob("reports/*.ipynb"):
        download = book / "notebooks/reports" / chapter.name
        assert f'download="{chapter.name}"' in download.with_suffix(".html").read_text()
        assert sources(download, "code") == sources(chapter, "code")
        assert "{glue" not in "".join(sources(download, "markdown"))
    tab.goto((book / "notebooks/reports/laundering_published.html").as_uri())
    address = urlsplit(each(tab, ".notebook-link a", "x.href")[0])
    saved = Path(shutil.copy(unquote(address.path), tmp_path))
    assert "by about 4.7 points over 22 pairs" in sources(saved, "markdown")[0]
    papermill.execute_notebook(saved, tmp_path / "run.ipynb", cwd=tmp_path, progress_bar=False)
    assert "placebo-drift" in [offer.name for offer in export.offered_by(tmp_path / "run.ipynb")]


def test_the_manual_leads_to_the_code(book):
    if not (resources.ROOT / ".git").exists():
        pytest.skip("needs a clone")
    start = (book / "book/manual/start.html").read_text()
    assert start.count('href="../../offtarget-source.zip"') == 2  # The text's, and the footer's.
    with zipfile.ZipFile(book / "offtarget-source.zip") as archive:
        for name in ("Makefile", "src/offtarget/seeds.py", "data/reference/parts.yaml"):
            assert archive.read(f"offtarget/{name}") == (resources.ROOT / name).read_bytes()


def test_an_export_holds_every_figure_and_table_of_the_pages(book, tmp_path, monkeypatch, capsys):
    # The render has just executed them.
    executed = sorted(book.parent.glob("notebooks/reports/*.ipynb"))
    monkeypatch.setattr(export, "execute_chapters", lambda *_: executed)
    shutil.copytree(book.parent / "own", tmp_path / "out/results")
    files.write_bytes(tmp_path / "paper/main.tex", b"mine")
    assert main(["export", "--out", str(tmp_path / "out"), "--to", str(tmp_path / "paper")]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'paper'}\n"
    assert (tmp_path / "paper/main.tex").read_text() == "mine"
    for path in book.glob("notebooks/reports/*.html"):
        text = path.read_text()
        saved = [file.read_bytes() for file in tmp_path.glob(f"paper/{path.stem}/*")]
        if path.stem == "laundering_yours":  # This reader has no such runs.
            assert not saved
            continue
        assert sorted(saved) == sorted(content for _, content in page.downloads(text))
        assert len(saved) == 3 * text.count('"result-figure"') + 2 * text.count('"result-table"')
    assert (tmp_path / "paper/hacking_yours/strict-hacks-by-arm.pdf").read_bytes()[:4] == b"%PDF"
    assert "hacking_yours/fisher-tests,table," in (tmp_path / "paper/captions.csv").read_text()
