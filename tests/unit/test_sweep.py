import contextlib
import csv
import io
import random
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.errors import UsageError
from draftlane.speculation.stats import SpecDecodeStats
from draftlane.tuning.load import RequestResult, Trial
from draftlane.tuning.prompts import Prompt
from draftlane.tuning.report import write_report
from draftlane.tuning.sweep import run
from draftlane.tuning.sweep.advice import advise
from draftlane.tuning.sweep.figures import figures, interval
from draftlane.tuning.sweep.plan import Arm, SweepPlan
from draftlane.tuning.sweep.row import Row
from draftlane.tuning.sweep.run import BenchmarkTarget
from draftlane.tuning.sweep.sheet import from_csv, to_csv
from draftlane.tuning.text import BadRecord

HEADER = (
    "target,method,dataset,n,output_tok_s,baseline_tok_s,mean_accepted_length,acceptance_rate,per_position"
)
PLAIN_FILE = f"{HEADER}\nm,MTP,d,1,4060,2344,1.95,0.948,0.948\nm,MTP,d,2,950.5,2344,2.8,0.9,0.95;0.85\n"


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 9), st.sets(st.integers(1, 12), min_size=1), st.integers(1, 4), st.booleans())
def test_every_arm_gets_every_prompt_at_every_load(prompts, concurrencies, rounds, side_by_side):
    plan = SweepPlan(range(prompts), sorted(concurrencies), rounds, 1)
    arms = [Arm("a", 2), Arm("a", "auto"), Arm("b", 2)]
    stages = plan.stages(Arm("off"), arms, side_by_side)
    sent = {arm: Counter() for arm in (Arm("off"), *arms)}
    for stage in stages:
        assert side_by_side or len({planned.arm.target for planned in stage}) == 1
        for planned in stage:
            sent[planned.arm].update((planned.concurrency, each) for each in plan.prompts_of(planned))
    assert all(
        counts == sent[Arm("off")] and len(counts) == prompts * len(concurrencies) for counts in sent.values()
    )
    assert [any(planned.arm.target == "a" for planned in stage) for stage in stages].count(True) == 1


def trial(seconds, text="a"):
    return Trial(
        (RequestResult(text, 101, 51, 0.5, seconds, SpecDecodeStats(50, 100, (30, 20, 0))),), seconds
    )


def test_only_paired_rounds_are_compared():
    found = figures(
        {0: trial(1.5), 1: trial(1.5, "b"), 2: trial(99)}, {0: trial(3), 1: trial(3)}, is_greedy=True
    )
    assert found.pop("per_position") == (0.6, 0.4)
    assert found == pytest.approx(
        {
            "trials": 2,
            "output_tok_s": 101 / 1.5,
            "baseline_tok_s": 101 / 3,
            "speedup_low": 2,
            "speedup_high": 2,
        }
        | {"ttft_ms": 500, "tpot_ms": 10, "chunk_ms": 20, "agreement": 0.5}
        | {"mean_accepted_length": 2, "acceptance_rate": 0.5}
    )


@pytest.mark.parametrize("rounds", [3, 12])
def test_the_interval_holds_the_truth_19_times_in_20(rounds):
    rng = random.Random(rounds)

    def holds():
        noisy = [
            (trial(rng.lognormvariate(0, 0.1)), trial(2 * rng.lognormvariate(0, 0.1))) for _ in range(rounds)
        ]
        low, high = interval(noisy)
        return low <= 2 <= high

    assert 930 <= sum(holds() for _ in range(1000)) <= 970


def arm(depth, *speedups, width=0.05):
    return [
        Row(
            **{"target": "m", "method": "ngram", "n": depth, "concurrency": 4**index, "trials": 3},
            **{
                "output_tok_s": each,
                "baseline_tok_s": 1,
                "speedup_low": each - width,
                "speedup_high": each + width,
            },
        )
        for index, each in enumerate(speedups)
    ]


@pytest.mark.parametrize(
    ("rows", "ending", "limit", "words"),
    [
        (arm(4, 2, 1.5, 0.9) + arm("auto", 1.5, 1.2, 1), "--depth 4", 16, "up to a concurrency of 4"),
        (arm(4, 2, 1.5, 1.2) + arm("auto", 2, 1.45, 1.2), "--depth auto", None, "still pays"),
        (arm(4, 1.2, 1.2) + arm(8, 3), "--depth 4", None, "1.20 times"),
        (arm(4, 0.9, 0.8, 0.7) + arm(8, 2.5, 2.5), "--depth 8", None, "not measured for 16 at once"),
        (arm(4, 1.1, 1.1, 1.1) + arm(8, 2.5, 2.5), "--depth 8", None, "2.50 times"),
        (arm(4, 0.9, 0.8) + arm(8, 2.5), "--depth 8", None, "not measured for 4 at once"),
        (arm(4, 0.7, 1.5, 1.6), "--depth 4", None, "slower than no drafter for 1 at once (0.70)"),
        (arm(4, 2, 1.03), "--depth 4", None, "Above 1 the gain is within the noise"),
        (arm(4, 0.9, 0.8), "--speculate off", None, "Nothing beats no drafter"),
        (arm(4, 1.1, 1.1, width=0.2), "--speculate off", None, "within the noise"),
        (arm(4, 1.2, 0.5), "--speculate off", None, "only at a concurrency of 1"),
    ],
)
def test_advice(rows, ending, limit, words):
    advice = advise(rows)
    assert (advice.command.endswith(ending), advice.stops_paying_at, words in advice.summary) == (
        True,
        limit,
        True,
    )


def test_advice_names_the_best_setting_at_each_load_and_what_was_left_out():
    unpaired = [row.model_copy(update={"baseline_tok_s": None}) for row in arm(2, 9)]
    assert advise(arm(4, 1.2, 1.3, 0.9) + arm(8, 3) + unpaired).details() == [
        "At 1 at once: ngram, depth 8 (3.00).",
        "At 4 at once: ngram, depth 4 (1.30).",
        "At 16 at once: no drafter (1.00).",
        "No speed-up of ngram, depth 2 is known for 1 at once; 4 at once; 16 at once.",
        "No speed-up of ngram, depth 8 is known for 4 at once; 16 at once.",
    ]


def test_the_order_of_rows_changes_no_advice():
    rng = random.Random(0)
    for _ in range(200):
        rows = [
            row.model_copy(update={"dataset": dataset})
            for dataset in ("chat", "code")
            for depth in (2, 4, "auto")
            for row in arm(depth, *rng.choices((0.7, 1, 1.3, 2), k=rng.randint(1, 3)))
        ]
        assert advise(rng.sample(rows, len(rows))) == advise(rows)


def test_every_summary_of_a_simulated_sweep_says_so():
    rows = [row.model_copy(update={"engine": "sim"}) for row in arm(4, 2)]
    assert "simulated" in advise(rows).summary
    assert "simulated" not in advise(arm(4, 2)).summary


def test_two_engines_of_one_method_are_judged_apart():
    slow, fast = (
        [row.model_copy(update={"variant": str(gain)}) for row in arm(4, gain)] for gain in (0.9, 1.4)
    )
    assert advise(slow + fast).choice == "ngram 1.4, depth 4"


def test_a_published_row_gets_its_recipes_drafter():
    row = Row(target="Qwen/Qwen3-8B", method="DSpark", n=7, output_tok_s=3, baseline_tok_s=2)
    assert advise([row]).command.endswith("--speculate dspark:deepseek-ai/dspark_qwen3_8b_block7 --depth 7")


@settings(derandomize=True, deadline=None)
@given(st.text("'=+-@,;\"a \n", min_size=1).map(lambda text: text.strip() + "z"))
def test_names_survive_and_are_never_formulas(name):
    row = Row(target=name, method="m", n="auto", output_tok_s=1000, per_position=(0.5,), command=name)
    assert from_csv(to_csv([row]).encode()) == [row]
    assert not next(csv.DictReader(io.StringIO(to_csv([row]))))["target"].startswith(tuple("=+-@"))


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffMy sweep\r\n\r\n" + PLAIN_FILE.replace("\n", ",,\r\n") + ",,,\r\n",
        f'{HEADER}\nm,MTP,d,1.0,"4,060","2,344",1.95,94.8%,0.948\nm,MTP,d,2,950.5,2344,2.8,90%,0.95;0.85',
        HEADER.replace(",", ";")
        + '\nm;MTP;d;1;4.060;2 344;1,95;0,948;0,948\nm;MTP;d;2;950,5;2344;2,8;0,9;"0.95;0.85"',
        PLAIN_FILE.replace(",", ";"),
        PLAIN_FILE.replace("MTP,d,2", "Mtp,d,2"),
        PLAIN_FILE.replace(",", "\t").replace("output_tok_s", "Output tok/s"),
    ],
)
def test_a_trip_through_a_spreadsheet_changes_nothing(saved):
    def rounded(data):
        return to_csv(from_csv(data.encode()))

    assert rounded(saved) == rounded(PLAIN_FILE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN_FILE.replace("950.5", "fast"), "line 3: `output_tok_s` is 'fast'"),
        (PLAIN_FILE.replace("950.5", '"950,5"'), "line 3: `output_tok_s` is '950,5'"),
        ("target;method;n;output_tok_s;baseline_tok_s\nm;MTP;1;250,125;100", "read two ways"),
        (PLAIN_FILE.replace(",n,", ",depth,"), "line 1: the header has no `n`"),
        (f"{HEADER},version\nm,MTP,d,1,2,1,,,,2", "upgrade Draftlane"),
        (HEADER, "no rows"),
        (PLAIN_FILE.replace("0.948\n", '"0.948\n'), "line 2: bad quoting"),
        (f'{HEADER},note\nm,a,d,1,2,1,,,,"open\nm,a,d,2,9,1,,,,\n', "line 2: bad quoting"),
        (f'{HEADER},note\nm,a,d,1,2,1,,,,"open\nm,a,d,2,9,1,,,,5"\n', "line 2: a quote is not closed"),
    ],
)
def test_a_bad_row_is_named(text, message):
    with pytest.raises(BadRecord, match=message):
        from_csv(text.encode())


def test_the_baseline_is_no_method_in_any_case():
    rows = from_csv(f"{HEADER}\nm,None,d,0,1.1,1\nm,MTP,d,1,0.9,1".encode())
    assert "Nothing beats no drafter. The closest is MTP" in advise(rows).summary


def test_a_report_replaces_a_page_and_never_a_sweep(tmp_path):
    one, other, page = (tmp_path / name for name in ("a.csv", "b.csv", "a.html"))
    one.write_text(PLAIN_FILE)
    other.write_text(PLAIN_FILE + "a damaged row")
    for output in (one, other):
        with pytest.raises(UsageError, match="would replace the sweep"):
            write_report(one, output)
        assert output.read_text().startswith(PLAIN_FILE)
    page.write_text("<p>An earlier page")
    write_report(one, page)
    assert "<svg" in page.read_text()


def test_no_damage_gives_another_kind_of_error():
    rng, read = random.Random(0), 0
    for _ in range(3000):
        data = bytearray(PLAIN_FILE.encode())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice(b',;."%\n\r\0\xff-e9 ')
        with contextlib.suppress(BadRecord):
            read += bool(advise(from_csv(bytes(data))).summary)
    assert 100 < read < 2900


@pytest.mark.parametrize(
    ("side_by_side", "deadline", "rounds"), [(True, 0, 2), (False, 0, 2), (True, 1e99, 5)]
)
async def test_past_its_deadline_a_sweep_ends_level(monkeypatch, side_by_side, deadline, rounds):
    worker = SimpleNamespace(governor=None, engine="sim")
    lane = AsyncMock(
        status=SimpleNamespace(model="m", lane="l", method="ngram", drafter=None, workers=[worker])
    )
    monkeypatch.setattr(
        run,
        "run_trial",
        AsyncMock(return_value=Trial((RequestResult("a", 9, 9, 1, 2, SpecDecodeStats()),), 2)),
    )
    monkeypatch.setattr(run, "prompts_that_fit", AsyncMock(side_effect=lambda _, prompts, *__: prompts))
    targets = [
        BenchmarkTarget(name, ceiling, lambda: nullcontext(lane), lambda _: [])
        for name, ceiling in (("off", 0), ("ngram", 4))
    ]
    plan = SweepPlan([Prompt("", ({"content": text},)) for text in "abcde"], [1], 2, 1)
    sweep = run.Sweep(targets, run.SweepConfig(plan, "", 9, 0, [3, "auto"], side_by_side, deadline))
    await sweep.run(lambda _: None)
    drafted = {row.trials for row in sweep.rows() if row.n}
    assert drafted == {rounds}
