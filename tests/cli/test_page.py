"""`gpucache show --html`, in a real browser."""

import shutil

import pytest

from gpucache.cli import main
from tests.conftest import unavailable
from tests.support.data import build, save_picture

playwright = pytest.importorskip("playwright.sync_api")

HOSTILE = "</span></pre><script>document.title = 'ran'</script>"
HOSTILE += "<img src=x onerror=\"document.title = 'ran'\"> &amp; {{ 1 }}"


@pytest.mark.slow
def test_the_page_is_self_contained_and_dataset_text_stays_text(tmp_path):
    chromium = shutil.which("chromium") or unavailable("CI", "chromium is not installed")
    rows = [
        {
            "image": save_picture(tmp_path / f"{n}.jpg", 56, 112, orientation=6),
            "prompt": "Q",
            "response": HOSTILE + "!" * n,
        }
        for n in range(3)
    ]
    cache = build(tmp_path, [*rows, {**rows[0], "image": "<b>gone</b>.jpg"}], max_rejected=1)
    assert main(["show", str(cache), "--html", str(tmp_path / "page.html")]) == 0
    with playwright.sync_playwright() as driver:
        page, requests = driver.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        assert page.title() == "cache · gpucache"
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.locator("pre .supervised").first.inner_text() == HOSTILE + "<eos>"
        assert (
            page.locator("img").evaluate_all("all => all.map(i => [i.naturalWidth, i.naturalHeight])")
            == [[56, 112]] * 3
        )
        assert "<b>gone</b>.jpg" in page.locator("table").inner_text()
        assert page.locator(".bars").count() == 2
