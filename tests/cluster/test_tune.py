"""`draftlane tune` and `report` as they are typed, on simulated engines whose best setting is known."""

import csv
import json
import signal

import pytest

from draftlane.tuning.sweep.row import Row
from draftlane.tuning.sweep.sheet import from_csv, to_csv
from tests.support.browser import MARKUP, browse
from tests.support.processes import DRAFTLANE, SMALL_MODEL, Cluster, Process, draftlane, http, wait_for
from tests.support.recordings import recorded, write_recording

SMALL = ("--num-prompts", "3", "--max-tokens", "25", "--concurrency", "1,3")


def test_a_sweep_counts_exactly_and_its_report_draws_offline(tmp_path):
    sweep, prompts = tmp_path / "sweep.csv", tmp_path / f"={MARKUP}.txt"
    prompts.write_text("one\ntwo\n" + "long " * 999 + "\nthree\n")
    engine = ("--engine", "sim", "--sim-accepted", "2", "--sim-step-ms", "20", "--max-model-len", "128")
    result = draftlane(
        "tune",
        SMALL_MODEL,
        "--prompts",
        prompts,
        "--depth",
        "1,4,auto",
        "-o",
        sweep,
        *SMALL,
        "--num-prompts",
        "4",
        *engine,
    )
    assert result.returncode == 0, result.stderr
    assert "Trial 24 of 24" in result.stderr
    assert "Skipped a prompt" in result.stderr and "context of 128: line 3" in result.stderr
    assert "simulated" in result.stdout
    assert result.stdout.splitlines()[-1].startswith(f"  draftlane serve {SMALL_MODEL} --speculate")

    rows = from_csv(sweep.read_bytes())
    assert [(row.method, row.n) for row in rows] == [
        ("none", 0),
        ("ngram", 1),
        ("ngram", 4),
        ("ngram", "auto"),
    ] * 2
    assert [(row.mean_accepted_length, row.acceptance_rate, row.per_position) for row in rows[:3]] == [
        (1, None, ()),
        (2, 1, (1,)),
        (3, 0.5, (1, 1)),
    ]
    assert {(row.agreement, row.trials) for row in rows} == {(1, 3)}
    assert all(row.speedup_low <= row.speedup + 1e-3 <= row.speedup_high + 2e-3 for row in rows)
    assert next(csv.DictReader(sweep.read_text().splitlines()))["dataset"] == f"'={MARKUP}"

    assert "exists" in draftlane("tune", SMALL_MODEL, "-o", sweep).stderr
    assert draftlane("report", sweep, "-o", tmp_path / "report.html").returncode == 0
    with browse((tmp_path / "report.html").as_uri()) as page:
        assert page.locator(".panels svg, .heat table").count() == 4
        assert MARKUP in page.locator("figcaption").first.text_content()
        assert "draftlane serve" in page.locator(".advice pre").text_content()
        assert page.locator("img").count() == 0


def test_a_model_drafter_is_also_measured_with_ngram_beside_it(tmp_path):
    prompts = tmp_path / "tools.jsonl"
    prompts.write_text(json.dumps({"ask": "Why?", "tools": [{"name": "area"}]}))
    result = draftlane(
        *("tune", SMALL_MODEL, "--engine", "sim", "--sim-step-ms", "1", "-o", tmp_path / "sweep.csv"),
        *("--prompts", prompts, "--prompt-field", "ask", "--concurrency", "1", "--max-tokens", "9"),
        *("--speculate", "eagle3:org/drafter", "--mix-ngram", "--depth", "auto"),
    )
    assert result.returncode == 0, result.stderr
    assert "left out" not in result.stderr.lower()
    rows = from_csv((tmp_path / "sweep.csv").read_bytes())
    assert [(row.method, row.variant, "--mix-ngram" in row.command, row.version) for row in rows] == [
        ("none", "", False, 1),
        ("eagle3", "", False, 1),
        ("eagle3", "--mix-ngram", True, 1),
    ]
    assert not any("--ngram-memory" in row.command or "parser" in row.command for row in rows)


def test_recorded_traffic_is_replayed_on_every_route(tmp_path):
    asked = [{"role": "user", "content": "Why?"}]
    requests = [
        ("/v1/chat/completions", {"messages": asked, "max_tokens": 25}),
        ("/v1/messages", {"messages": asked, "max_tokens": 9, "temperature": 0.5}),
        ("/v1/completions", {"prompt": "long " * 999}),
        ("/v1/completions", {"prompt": "Once", "max_tokens": 7}),
        ("/v1/responses", {"input": "Why?", "instructions": " " * 9, "max_output_tokens": 16}),
        ("/v1/responses", {"input": "Why?", "max_output_tokens": 16, "metadata": {"a": "b"}}),
    ]
    lines = [recorded(path, body, arrived=at / 20, tenant="ab") for at, (path, body) in enumerate(requests)]
    engine = ("--engine", "sim", "--sim-accepted", "2", "--sim-step-ms", "5", "--max-model-len", "128")
    given = ("--replay", write_recording(tmp_path / "traffic", lines), "--depth", "4", "--json")
    result = draftlane("tune", SMALL_MODEL, *given, *engine, "-o", tmp_path / "sweep.csv")
    assert result.returncode == 0, result.stderr
    assert "cut short" in result.stderr
    refusals = [line for line in result.stderr.splitlines() if "Skipped a request" in line]
    assert len(refusals) == 2 and all(line.endswith(f": {lines[2].id}.") for line in refusals)
    figures = [
        (row["method"], row["dataset"], row["concurrency"], row["trials"], row["mean_accepted_length"])
        for row in json.loads(result.stdout)["rows"]
    ]
    assert figures == [("none", "replay of traffic", None, 3, 1), ("ngram", "replay of traffic", None, 3, 3)]


def test_a_file_with_only_the_published_columns_draws(tmp_path):
    row = Row(target=MARKUP, method=MARKUP, n=2, output_tok_s=9, baseline_tok_s=10, per_position=(0.5, 0.2))
    lines = [",".join(line.split(",")[:9]) for line in to_csv([row]).splitlines()]
    (tmp_path / "published.csv").write_text("\n".join(lines))
    assert "Nothing beats" in draftlane("report", tmp_path / "published.csv").stdout
    with browse((tmp_path / "published.html").as_uri()) as page:
        assert page.locator(".panels svg, .heat table").count() == 2
        assert page.locator("h2").text_content() == MARKUP
        assert page.locator("img").count() == 0


def test_a_deployment_gets_its_policy_back_however_the_sweep_ends(tmp_path):
    def depth():
        lanes = json.loads(http("GET", f"{cluster.front.url}/draftlane/policy")[2])["lanes"]
        return lanes[0]["depth"]

    with Cluster() as cluster:
        cluster.front = cluster.frontend("--admin-key", "root")
        cluster.simulated("m", 1, "--sim-step-ms", "5")
        command = ("tune", "--url", cluster.front.url, "--depth", "2", *SMALL)
        refused = draftlane(*command, "-o", tmp_path / "refused.csv")
        assert (refused.returncode, "admin key" in refused.stderr, list(tmp_path.iterdir())) == (1, True, [])

        command += ("--api-key", "root")
        (tmp_path / "tools.jsonl").write_text(json.dumps({"prompt": "Why?", "tools": [{"name": "area"}]}))
        alone = draftlane(
            *command, "--prompts", tmp_path / "tools.jsonl", "--json", "-o", tmp_path / "alone.csv"
        )
        assert "`tools` are left out" in alone.stderr
        assert {row["baseline"] for row in json.loads(alone.stdout)["rows"]} == {"depth 0"}
        assert ("no plain lane" in alone.stderr, depth()) == (True, None)

        cluster.simulated("m", 1, "--sim-step-ms", "5", "--speculate", "off")
        assert (
            draftlane("policy", "--depth", "7", "--url", cluster.front.url, "--api-key", "root").returncode
            == 0
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            output = tmp_path / f"{number}.csv"
            with Process(*DRAFTLANE, *command, "--rounds", "999", "-o", output) as sweep:
                wait_for(lambda: sweep.assert_alive() or depth() == 2, "the depth to change")
                wait_for(lambda output=output: "ngram" in output.read_text(), "a row")
                sweep.popen.send_signal(number)
                assert sweep.popen.wait(60) == 130
            assert depth() == 7
            assert from_csv(output.read_bytes())[0].baseline == "no drafter"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (("tune",), "Name a MODEL"),
        (("tune", "m", "--depth", "2,deep"), "neither auto nor"),
        (("tune", "--url", "http://127.0.0.1:1", "--dtype", "float32"), "drop --dtype"),
        (("tune", SMALL_MODEL, "--speculate", "off", "--engine", "sim"), "no drafter to measure"),
        (("tune", SMALL_MODEL, "--mix-ngram", "--engine", "sim"), "can take --mix-ngram"),
        (("tune", SMALL_MODEL, "--ngram-memory", "1G"), "drop it until you serve"),
        (("tune", "m", "--replay", "d", "--concurrency", "2"), "drop --concurrency"),
        (("tune", "m", "--replay", "."), "holds no traffic"),
        (("report", "no-such.csv"), "Cannot read"),
        (("report", __file__), "line 1: no header"),
    ],
)
def test_a_wrong_call_is_told_the_fix(words, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = draftlane(*words)
    assert (result.returncode, advice in result.stderr, list(tmp_path.iterdir())) == (2, True, []), (
        result.stderr
    )
