"""What the console and `status` show of lost workers, and of lost servers."""

import signal

from playwright.sync_api import expect

from tests.support.browser import browse
from tests.support.processes import Cluster, draftlane


def test_what_is_lost_stays_in_view_and_what_is_unknown_says_so():
    with Cluster() as cluster:
        cluster.front = cluster.frontend()
        (alone,) = cluster.simulated("first", 1)
        (decode,) = cluster.simulated("second", 1, "--role", "decode")
        prefill = cluster.prefill("second")
        with browse(f"{cluster.front.url}/console") as page:
            health, alerts, cards = page.locator("#health"), page.locator("#alerts"), page.locator(".lane")
            expect(health).to_have_text("serving")
            titles = cards.locator("h2").all_text_contents()

            alone.popen.kill()
            prefill.popen.send_signal(signal.SIGSTOP)
            expect(alerts).to_contain_text(f"Worker {alone.worker_id} of lane")
            expect(alerts).to_contain_text(f"Prefill worker {prefill.worker_id}")
            expect(health).to_have_text("serving, with 2 alerts")
            for worker in (alone, prefill):
                expect(page.get_by_role("row", name=worker.worker_id)).to_contain_text("lost")
            expect(cards.first).to_contain_text("Old figures")
            assert cards.locator("h2").all_text_contents() == titles
            printed = draftlane("status", "--url", cluster.front.url).stdout
            assert f"ALERT: Worker {alone.worker_id}" in printed

            prefill.popen.send_signal(signal.SIGCONT)
            expect(health).to_have_text("serving, with an alert")

            cards.first.get_by_label("Share").fill("20")
            cards.first.get_by_role("button", name="Apply").click()
            expect(cards.first.locator("output")).to_have_text("Applied")
            (replacement,) = cluster.simulated("first", 1)
            expect(health).to_have_text("serving")
            expect(cards.first).to_contain_text(replacement.worker_id)
            expect(cards.first).not_to_contain_text(alone.worker_id)
            assert cluster.front.lanes()[0]["weight"] == 0.2

            cluster.nats.popen.send_signal(signal.SIGSTOP)
            try:
                expect(alerts).to_contain_text("NATS does not answer")
                assert alerts.locator("p").count() == 1
            finally:
                cluster.nats.popen.send_signal(signal.SIGCONT)
            expect(health).to_have_text("serving")

            cluster.etcd.popen.kill()
            expect(alerts).to_contain_text("Policy is unknown")
            expect(cards.last.get_by_label("Share")).to_have_attribute("placeholder", "unknown")
            cluster.nats.popen.kill()
            expect(alerts).to_contain_text("NATS does not answer")
            expect(page.get_by_role("row", name=decode.worker_id)).to_contain_text("unknown")
            expect(cards.last).to_contain_text("Old figures")
            page.reload()
            expect(cards.last).to_contain_text("No figures are known")
            expect(cards.last.locator("[data-part=rate]")).to_have_text("unknown")
