"""The labelling page, in Chromium, from a file."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from fastecb.engine.adapting.page import write_sheet_and_page
from fastecb.engine.text_formats import as_csv

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("chromium")]
CLASSES = ["</script><img src=x onerror=alert(1)>", '=1+1, "two"', "café"]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def opened(browser, tmp_path):
    paths, faults = [tmp_path / f"<b>é,{number}.tif" for number in range(4)], []

    def open_page(column, cells, classes=CLASSES):
        for path in paths:
            Image.new("RGB", (30, 20), "teal").save(path)
        header = ("image", "label", column)
        write_sheet_and_page(tmp_path / "s.csv", tmp_path / "s.html", header, paths, cells, classes, None)
        page = browser.new_context(offline=True).new_page()
        for event in ("pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        page.on(
            "request", lambda sent: sent.url.startswith(("file:", "data:", "blob:")) or faults.append(sent)
        )
        page.goto((tmp_path / "s.html").as_uri())

        def assert_saves(labels):
            with page.expect_download() as download:
                page.click("#save")
            expected = as_csv(header, zip(map(str, paths), labels, cells, strict=True))
            assert Path(download.value.path()).read_bytes() == expected.encode("utf-8-sig")

        return page, assert_saves

    yield open_page
    assert not faults


def test_keys_skip_undo_reload_and_save(opened):
    page, assert_saves = opened("guess", [CLASSES[0]] * 4)
    assert page.evaluate("document.images.length") == 1 and page.evaluate("picture.naturalWidth") == 30
    assert page.inner_text("#caption") == f"<b>é,0.tif: the model's guess is {CLASSES[0]}."
    for key in ("2", "Space", "3", "Backspace", "9"):
        page.keyboard.press(key)
    page.reload()
    assert page.inner_text("#count") == "1 of 4 labelled, 1 skipped"
    page.click("#classes button")
    page.keyboard.press("3")
    assert_saves([CLASSES[1], "", CLASSES[0], CLASSES[2]])
    page.click("#again")
    page.keyboard.press("3")
    assert_saves([CLASSES[1], CLASSES[2], CLASSES[0], CLASSES[2]])


def test_an_audit_shows_no_guess_and_many_classes_are_typed(opened):
    page, assert_saves = opened(
        "audit_sample", ["yes"] * 4, [f"kind {number}" for number in range(50, 0, -1)]
    )
    assert not page.inner_text("#caption") and not page.query_selector("[aria-pressed=true]")
    page.keyboard.type("kind 4\n37\n")
    assert_saves(["kind 4", "kind 37", "", ""])
