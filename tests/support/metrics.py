"""Reads a frontend's `/metrics` and its access log."""

import shlex

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import http, wait_for


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class Scrape:
    def __init__(self, server, key=""):
        status, _, text = http("GET", f"{server.url}/metrics", headers=bearer(key))
        assert status == 200, text
        self.families = list(text_string_to_metric_families(text.decode()))
        self.samples = [sample for family in self.families for sample in family.samples]

    def values(self, name, **labels):
        return [
            each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()
        ]

    def sum(self, name, **labels):
        return sum(self.values(name, **labels))


def access_line(server, request_id):
    """The fields of the one line for that request."""
    mark = f"request_id={request_id} "
    (line,) = wait_for(lambda: [each for each in server.lines if mark in each], "the access log")
    return dict(pair.split("=", 1) for pair in shlex.split(line[line.index(mark) :]))
