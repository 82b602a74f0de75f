import json

from draftlane.speculation.stats import SpecDecodeStats

MIXED = SpecDecodeStats(steps=7, drafted=20, accepted_at=(5, 3, 1), ngram_drafted=8, ngram_accepted=6)


def test_what_the_ngram_drafter_did_not_propose_is_the_engines():
    assert MIXED.summary()["by_source"] == {
        "ngram": {"drafted": 8, "accepted": 6},
        "engine": {"drafted": 12, "accepted": 3},
    }


def test_a_summary_round_trips():
    assert SpecDecodeStats.from_summary(json.loads(json.dumps(MIXED.summary()))) == MIXED
