"""The audit's HTML report in a real browser, and the escaping of users' text in every format."""

import csv
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from parapo.artifacts import files
from parapo.report.excerpts import highlight_words
from parapo.report.verdict import Gate
from scipy import stats
from stored_audit import store_audit, write_report
from support import run_audit

MARKUP_TEXT = (
    r"</script><script>document.title='run'</script><img src=x onerror=alert(1)> =1+1 \input{/etc/x} $(touch made) `id`"
)
MARKUP_FILE_NAME = r"=1+1 <b>\input{x} $(touch made);'.txt"


@pytest.fixture(scope="module")
def audit_directory(build_once, memorized_model, model_directory):
    """The outputs of an audit whose texts, file name and system prompt contain markup."""

    def audit_corpus(directory):
        corpus = directory / "a corpus"
        corpus.mkdir(parents=True)
        (corpus / MARKUP_FILE_NAME).write_text(f"{MARKUP_TEXT} " + (memorized_model / "text.txt").read_text())
        (corpus / "hostile.txt").write_text(f"It begins with these plain words and goes on. {MARKUP_TEXT} zebra")
        models = [model_directory, memorized_model / "model"]
        run_audit(corpus, models, directory / "an audit", exhaustive=True, system=MARKUP_TEXT)

    return build_once("audited", audit_corpus) / "an audit"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from selenium import webdriver

    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.add_argument(f"--user-data-dir={tmp_path_factory.mktemp('chromium')}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_a_browser_sorts_searches_and_expands_an_excerpt(audit_directory, browser):
    def find_visible(selector):
        return [element for element in browser.find_elements("css selector", selector) if element.is_displayed()]

    def list_documents():
        return [cell.text for cell in find_visible(".metrics.searchable:not(.excerpts, .prose) tbody td:first-child")]

    browser.set_window_size(1300, 3000)
    browser.get((audit_directory / "report.html").as_uri())
    assert list_documents() == [f"{MARKUP_FILE_NAME}:1", "hostile.txt:1"]
    windows_heading = find_visible(".metrics.searchable:not(.excerpts, .prose) th")[1]
    windows_heading.click()
    windows_heading.click()
    assert list_documents() == ["hostile.txt:1", f"{MARKUP_FILE_NAME}:1"]
    assert windows_heading.get_attribute("aria-sort") == "ascending"
    assert len(find_visible("section:has(mark) .comparison")) == 1 and find_visible(".map svg:has(.copied)")
    assert find_visible("section")[0].text.startswith("Verdict\nMeasured: ")

    browser.find_element("id", "search").send_keys("WORDS AND GOES ON")
    (toggle,) = find_visible("section:has(mark) .toggle")
    assert toggle.text == "hostile.txt, line 1"
    assert list_documents() == find_visible("section:has(mark) .comparison") == []
    toggle.click()
    (excerpt,) = find_visible("section:has(mark) tr:has(.comparison)")
    assert "</script><script>document.title='run'</script>" in excerpt.text
    assert (browser.title, browser.get_log("browser")) == ("parapo audit", [])
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth > 0)") == [True, True]


def test_the_shareable_outputs_have_no_excerpts(audit_directory, memorized_model):
    full_page = (audit_directory / "report.html").read_text()
    words = set(re.findall(r"[a-z]{9,}", (memorized_model / "text.txt").read_text())) - {"document", "documents"}
    assert any(word in full_page for word in words)
    for name in ("report-share.html", "summary.json", "documents.csv", "table.md"):
        text = (audit_directory / name).read_text()
        assert not [word for word in [*words, "zebra", "onerror"] if word in text]
    assert not re.search(r"(src|href)=\"(?!data:|#)", full_page)


def test_a_documents_name_is_escaped(audit_directory):
    rows = list(csv.DictReader((audit_directory / "documents.csv").read_text("utf-8-sig").splitlines()))
    assert rows[0]["document"] == f"'{MARKUP_FILE_NAME}:1"
    latex = (audit_directory / "table.tex").read_text()
    assert r"=1+1 \textless{}b\textgreater{}\textbackslash{}input\{x\} \$(touch" in latex
    assert not [*audit_directory.parent.rglob("made"), *Path().glob("made")]


def test_highlights_merge_consecutive_words_and_preserve_the_text():
    expected = [(" ", False), ("a b", True), (", ", False), ("c\nd", True), (" e", False)]
    assert highlight_words(" a b, c\nd e", [0, 1, 3, 4]) == expected


def write_probe_output(directory, copied, clusters, documents):
    """Write a `probe` output with one window per element of the arrays, and return its statistics."""
    row_count = len(copied)
    indices = np.arange(row_count)
    columns = {"document": documents, "cluster": clusters, "copied": copied, "sampled": copied, "rouge_l": copied * 1.0}
    columns |= {name: np.ones(row_count) for name in ("weight", "agreement", "min_k", "distinct3")}
    columns |= {"logp": -np.ones(row_count), "span": copied * 20, "start": indices % 50 * 14}
    columns |= dict.fromkeys(("benchmark", "reason", "prompt", "reference", "output"), pa.repeat("audit", row_count))
    return store_audit(directory, pa.table(columns | {"id": pa.array(indices).cast(pa.string())}))


@pytest.mark.parametrize("cluster_size", [1, 6])
def test_the_interval_is_wilsons_with_one_trial_per_cluster(tmp_path, cluster_size):
    clusters = np.arange(400).repeat(cluster_size)
    totals = write_probe_output(tmp_path, clusters % 4 == 0, clusters, ["a"] * len(clusters)).compute_totals()
    wilson = stats.binomtest(100, 400).proportion_ci(method="wilson")
    expected = 25, 100 * wilson.low, 100 * wilson.high
    assert (totals["rate"], totals["low"], totals["high"]) == pytest.approx(expected, abs=0.02)


def test_the_page_size_is_bounded_for_a_million_windows(tmp_path):
    indices = np.arange(1_000_000)
    statistics = write_probe_output(tmp_path, indices % 7 == 0, indices // 5, (indices // 50).astype(str))
    summary, _ = write_report(tmp_path, statistics, Gate(14.5))
    assert (summary["failing_documents"], files.count_rows([tmp_path / "out/scores.parquet"])) == (2858, 1_000_000)
    assert (tmp_path / "out/report.html").stat().st_size < 600_000
