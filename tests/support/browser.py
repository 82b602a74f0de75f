"""A page in headless Chromium. It fails the test on a script error, a dialog or a request to elsewhere."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>$x$"

expect.set_options(timeout=60_000)


@contextmanager
def browse(url, width=1280, height=800):
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "run `bash dev/install_test_tools.sh`"
    home, faults = url.rpartition("/")[0], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        page.goto(url)
        yield page
        browser.close()
    assert not faults
