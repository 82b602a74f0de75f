"""The console in a browser, on a server with keys whose model is named in markup."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.api import say
from tests.support.browser import MARKUP, browse
from tests.support.processes import SMALL_MODEL, http, serve


@pytest.fixture
def server():
    flags = ("--engine", "sim", "--served-model-name", MARKUP, "--depth", "3", "--sim-accepted", "3,0,1,3")
    with serve(SMALL_MODEL, *flags, "--api-key", "user", "--admin-key", "root") as server:
        yield server


def enter_key(page, key):
    page.get_by_label("API or admin key").fill(key)
    page.get_by_role("button", name="Use key").click()
    expect(page.locator("#health")).to_have_text("serving")


def test_a_prompt_streams_in_bands_and_all_text_stays_text(server):
    with browse(f"{server.url}/console") as page:
        expect(page.locator("#health")).to_have_text("needs a key")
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

        expect(page.locator(".routes")).to_contain_text("only-lane 1")
        expect(page.locator(".lane .bars div")).to_have_count(3)
        expect(page.locator("[data-part=depth]")).to_contain_text("3.0")
        assert page.locator("img").count() == 0


def test_policy_takes_the_admin_key(server):
    def apply(depth):
        page.get_by_label("Depth").fill(depth)
        page.get_by_role("button", name="Apply").click()
        return page.locator("output")

    with browse(f"{server.url}/console") as page:
        enter_key(page, "user")
        expect(apply("2")).to_contain_text("admin key")
        enter_key(page, "root")
        expect(apply("999")).to_contain_text("built for depths up to")
        page.get_by_label("Share").fill("5")
        expect(apply("2")).to_have_text("Applied")
        expect(page.locator("[data-part=depth]")).to_contain_text("2.0")
        (policy,) = json.loads(http("GET", f"{server.url}/draftlane/policy", None, {"x-api-key": "user"})[2])[
            "lanes"
        ]
        assert (policy["depth"], policy["weight"]) == (2, 0.05)

        assert server.stop() == 0
        expect(page.locator("#alerts")).to_contain_text("does not answer")
