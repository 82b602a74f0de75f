"""A sweep's page in a browser, with more drafters than colours and long names."""

import re

from draftlane.tuning.report import render
from draftlane.tuning.sweep.row import Row
from tests.support.browser import MARKUP, assert_legible, browse, scrolls_sideways

DRAFTERS = [f"an-organisation/a-drafter-for-Llama-3.1-8B-Instruct-number-{number}" for number in range(8)]
PIXEL_SIZES = """texts => texts.map(
  (text) => parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a
)"""
CUT_FIGURES = """cells => cells.filter((cell) => {
  const text = new Range();
  text.selectNodeContents(cell);
  const isBroken = /^[\\d.,%]+$/.test(cell.textContent) && text.getClientRects().length > 1;
  const edge = cell.closest("section").getBoundingClientRect().right;
  return isBroken || text.getBoundingClientRect().right > edge;
}).map((cell) => cell.textContent)"""


def sweep():
    for load in (1, 16):
        shared = {"target": MARKUP, "concurrency": load, "baseline_tok_s": 50 * load**0.8}
        yield Row(method="none", n=0, output_tok_s=shared["baseline_tok_s"], tpot_ms=20 + load, **shared)
        for rank, drafter in enumerate([*DRAFTERS, MARKUP]):
            for place, depth in enumerate((2, 4, "auto")):
                gain = 1.1 + rank / 7 + place / 9 - load / 40
                figures = {"output_tok_s": gain * shared["baseline_tok_s"], "tpot_ms": (20 + load) / gain}
                accepted = tuple(0.9**position for position in range(2 + 7 * place))
                yield Row(
                    method="eagle3", drafter=drafter, n=depth, per_position=accepted, **figures, **shared
                )


def test_it_reads_on_a_phone_and_in_the_dark(tmp_path):
    path = tmp_path / "sweep.html"
    path.write_text(render(list(sweep()), "sweep.csv"))
    with browse(path.as_uri(), width=390) as page:
        assert not scrolls_sideways(page)
        sizes = page.locator("svg text").evaluate_all(PIXEL_SIZES)
        assert min(sizes) >= 11

        legend = page.locator(".legend").first
        assert all(drafter in legend.text_content() for drafter in DRAFTERS)
        pens = legend.locator("i").evaluate_all("marks => marks.map((mark) => mark.outerHTML)")
        assert len(set(pens)) == len(DRAFTERS) + 2
        assert page.locator("img").count() == 0

        page.locator("summary").click()
        for width in (390, 800, 1001, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.locator("td").evaluate_all(CUT_FIGURES) == [], width

        assert_legible(page, "svg text, .heat td, th, .advice *, .caption")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 22, 25)"


def test_a_method_keeps_its_colour_and_a_sweep_without_loads_says_so():
    measured = [("a", "mtp"), ("a", "eagle3"), ("b", "eagle3"), ("b", "dflash")]
    speeds = {"n": 2, "output_tok_s": 2, "baseline_tok_s": 1}
    page = render([Row(target=name, method=method, drafter=name, **speeds) for name, method in measured], "")
    pens = re.findall(r'<i style="color: (#\w+)">.</i> (\w+)', page)
    assert (len(pens), len(set(pens)), len(dict(pens))) == (4, 3, 3)
    assert page.count("no loads") == 2
