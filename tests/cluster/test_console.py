"""The console in a browser, on a server with keys whose model is named in markup."""

import json
import signal

import pytest
from playwright.sync_api import expect

from tests.support.api import say
from tests.support.browser import MARKUP, assert_legible, browse, scrolls_sideways
from tests.support.processes import SMALL_MODEL, http, serve

ADMIN = {"x-api-key": "root"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.json"
    keys.write_text(json.dumps({"search": "search-key", "billing": "billing-key"}))
    flags = ("--engine", "sim", "--served-model-name", MARKUP, "--depth", "3", "--sim-accepted", "3,0,1,3")
    access = ("--api-key", "user", "--admin-key", "root", "--api-keys-file", str(keys))
    with serve(SMALL_MODEL, *flags, *access) as server:
        yield server


@pytest.fixture
def page(server):
    set_policy(server, depth=None, max_depth=None, weight=None)
    with browse(f"{server.url}/console") as page:
        yield page


def set_policy(server, **change):
    assert http("PATCH", f"{server.url}/draftlane/policy", change, ADMIN)[0] == 200


def stored_policy(server):
    (policy,) = json.loads(http("GET", f"{server.url}/draftlane/policy", None, ADMIN)[2])["lanes"]
    return policy["depth"], policy["weight"]


def enter_key(page, key, health="serving"):
    page.get_by_label("API or admin key").fill(key)
    page.get_by_role("button", name="Use key").click()
    expect(page.locator("#health")).to_contain_text(health)


def apply_depth(page, depth):
    page.get_by_label("Depth").fill(depth)
    page.get_by_role("button", name="Apply").click()
    return page.locator("output")


def test_a_prompt_streams_in_bands_and_all_text_stays_text(page):
    enter_key(page, "user")
    expect(page.locator(".lane h2")).to_contain_text(MARKUP)
    text = f"one two three four five six seven eight {MARKUP}"
    page.get_by_label("Prompt").fill(say(text))
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#report")).to_contain_text("only-lane")
    assert page.locator("#answer").text_content() == text
    bands = page.locator("#answer span")
    assert bands.all_text_contents()[:4] == ["one", " two three four five", " six", " seven eight"]
    assert [bands.nth(index).get_attribute("title") for index in (0, 1)] == ["1 token", "4 tokens"]
    assert page.locator("#answer .several").first.text_content() == " two three four five"
    assert page.locator("#ending").text_content() == ""

    expect(page.locator(".routes")).to_contain_text("only-lane")
    expect(page.locator(".lane .bars div")).to_have_count(3)
    expect(page.locator("[data-part=window]")).to_contain_text("Over the last")
    headline, row = page.locator("[data-part=length], .lane td:nth-child(6)").all_text_contents()
    assert 1 < float(headline) == float(row)
    assert page.locator("img").count() == 0
    assert page.locator("#lane option").last.text_content().startswith("ngram-")
    assert_legible(page, ".badge, .hint, h3, th, .primary")
    page.set_viewport_size({"width": 390, "height": 800})
    assert not scrolls_sideways(page)


def test_a_cut_answer_says_why_and_a_double_click_cancels_nothing(page):
    enter_key(page, "user")
    page.get_by_label("Tokens").fill("40")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator("#ending")).to_contain_text("limit of tokens")

    page.get_by_label("Tokens").fill("4000")
    page.get_by_label("Prompt").fill(say("word " * 3000))
    page.get_by_role("button", name="Send").click()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#ending")).to_contain_text("you stopped it")

    half = 'data: {"choices": [{"delta": {"content": "half"}}]}\n\n'
    page.route("**/chat/completions", lambda route: route.fulfill(body=half))
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#ending")).to_have_text("The answer is cut. The connection closed.")


def test_each_trouble_with_a_key_has_its_own_message(page):
    alerts = page.locator("#alerts")
    expect(page.locator("#health")).to_have_text("needs a key")
    expect(alerts).to_contain_text("needs a key")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#ending")).to_contain_text("needs a key")
    expect(page.get_by_text("A key is in use")).to_be_hidden()
    enter_key(page, "wrong", "key refused")
    expect(alerts).to_contain_text("Check it")
    enter_key(page, "\N{LEFT DOUBLE QUOTATION MARK}user\N{RIGHT DOUBLE QUOTATION MARK}", "key refused")
    expect(alerts).to_contain_text("quotation marks")
    enter_key(page, "user")
    expect(apply_depth(page, "2")).to_contain_text("admin key. Enter it at the top of this page")
    enter_key(page, "revoked", "key refused")
    expect(page.locator("[data-part=window]")).to_contain_text("Old figures")
    page.reload()
    expect(page.get_by_text("A key is in use")).to_be_visible()
    page.get_by_role("button", name="Forget it").click()
    expect(page.locator("#health")).to_have_text("needs a key")


def test_the_table_of_teams_counts_requests_and_shows_a_named_key_only_its_own(server, page):
    for key in ("search-key", "billing-key", "billing-key"):
        request = {"model": MARKUP, "prompt": [5, 6, 7], "max_tokens": 4}
        assert http("POST", f"{server.url}/v1/completions", request, {"x-api-key": key})[0] == 200
    teams = page.locator("#teams")
    enter_key(page, "root")
    for name, counts in (("search", ["1", "7"]), ("billing", ["2", "14"])):
        expect(teams.get_by_role("row", name=name).locator("td")).to_have_text([name, "0", "0", *counts, "0"])
    expect(teams.get_by_text("Old figures")).to_be_hidden()
    page.set_viewport_size({"width": 390, "height": 800})
    assert teams.locator(".scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
    enter_key(page, "search-key")
    expect(teams.locator("td:first-child")).to_have_text(["search"])


def test_a_share_is_read_as_it_was_meant_or_refused(server, page):
    enter_key(page, "root")
    share, note = page.get_by_label("Share"), page.locator("output")
    typings = {"0,5": 0.005, " 25 %": 0.25, "1,2,3": None, "101": None, "five": None, ".5": 0.005}
    for typed, weight in typings.items():
        before = stored_policy(server)[1]
        share.clear()
        share.press_sequentially(typed)
        share.press("Enter")
        expect(note).to_have_text("Applied" if weight else "Not applied. Share is a number from 0 to 100.")
        assert stored_policy(server)[1] == (weight or before)


def test_a_change_whose_answer_is_lost_is_in_doubt_until_the_page_sees_it(server, page):
    enter_key(page, "root")
    page.get_by_label("Share").fill("0,0")
    page.route("**/draftlane/policy", lambda route: None)  # No answer comes.
    page.get_by_role("button", name="Apply").click()
    doubt = "Not confirmed, so it may still take effect. No answer came in time."
    expect(page.locator("output")).to_have_text(doubt)
    set_policy(server, weight=0)
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator("output")).to_have_text("Applied")


def test_a_frozen_frontend_is_noticed_before_its_request_times_out(server, page):
    enter_key(page, "root")
    server.popen.send_signal(signal.SIGSTOP)
    try:
        silent = "The frontend does not answer, so these figures are old."  # A timeout would add its cause.
        expect(page.locator("#alerts p").first).to_have_text(silent)
        expect(page.locator("#health")).to_have_text("no answer")
    finally:
        server.popen.send_signal(signal.SIGCONT)
    expect(page.locator("#health")).to_have_text("serving")


def test_an_edit_and_the_chosen_lane_outlast_a_restart(server, page):
    enter_key(page, "root")
    share, lane = page.get_by_label("Share"), page.locator("#lane")
    share.fill("7")
    (chosen,) = lane.select_option(index=1)
    page.route("**/draftlane/*", lambda route: route.abort())
    page.route("**/chat/completions", lambda route: route.abort())
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#ending")).to_have_text("The connection to the frontend failed.")
    expect(page.locator("#alerts")).to_contain_text("are old. The connection to the frontend failed.")
    expect(page.get_by_label("Depth")).to_have_attribute("placeholder", "unknown")

    status = json.loads(http("GET", f"{server.url}/draftlane/status", None, ADMIN)[2])
    page.route("**/draftlane/status", lambda route: route.fulfill(json=status | {"lanes": []}))
    expect(lane).to_contain_text("not ready")
    page.unroute_all()
    expect(lane).not_to_contain_text("not ready")
    expect(page.get_by_label("Depth")).to_be_enabled()
    assert (lane.input_value(), share.input_value()) == (chosen, "7")
    expect(page.locator("output")).to_have_text("Not applied yet")


def test_apply_sends_only_what_its_user_changed(server, page):
    enter_key(page, "root")
    share, note = page.get_by_label("Share"), page.locator("output")
    expect(apply_depth(page, "999")).to_contain_text("built for depths up to")
    share.fill("5")
    expect(apply_depth(page, "2")).to_have_text("Applied")
    assert stored_policy(server) == (2, 0.05)
    expect(page.locator("[data-part=depth]")).to_have_text("2.0")

    share.fill("50")
    expect(note).to_have_text("Not applied yet")
    set_policy(server, weight=0)
    expect(note).to_contain_text("Somebody else changed")
    expect(apply_depth(page, "1")).to_have_text("Applied")
    assert stored_policy(server) == (1, 0)
    expect(page.locator(".lane .badge:not(.info)")).to_have_text(["drained", "drained"])

    share.fill("7")
    share.fill("0")
    set_policy(server, weight=0.2)  # The page has not heard of this yet.
    expect(apply_depth(page, "3")).to_have_text("Applied")
    assert stored_policy(server) == (3, 0.2)


def test_the_page_outlives_cut_responses_and_keeps_a_selection(server, page):
    enter_key(page, "root")
    worker = page.locator(".lane td").first
    worker.select_text()
    page.route("**/draftlane/*", lambda route: route.fulfill(body='{"lanes": [{"mo'))
    expect(page.locator("#alerts")).to_contain_text("are old. The answer could not be read.")
    expect(page.get_by_label("Depth")).to_have_attribute("placeholder", "unknown")
    expect(page.locator(".lane.old .badge:not(.info)")).to_have_text(["unknown", "unknown"])
    assert_legible(page, ".badge, #alerts p, .window, td")

    page.unroute("**/draftlane/*")
    set_policy(server, depth=1)
    expect(page.get_by_label("Depth")).to_have_value("1")
    expect(page.locator(".lane:not(.old) [data-part=depth]")).to_have_text("1.0")
    assert page.evaluate("getSelection().toString()") == worker.text_content()


@pytest.mark.parametrize("path", ["/", "/console/"])
def test_the_addresses_that_people_type_lead_to_it(server, path):
    status, _, body = http("GET", server.url + path)
    assert (status, b"<title>Draftlane console" in body) == (401, True)
