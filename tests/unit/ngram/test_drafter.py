import random

from draftlane.speculation.ngram.drafter import NgramDrafter

MIB = 1 << 20


def text(seed, length, low=10, high=50_000):
    return random.Random(seed).sample(range(low, high), length)


def serve(drafter, answer, prompt=(1, 2, 3), price=0.05, limit=32, **options):
    """Decodes a known answer, and returns the draft of each step after the first."""
    drafter.add("r", prompt, max_tokens=len(answer), **options)
    drafter.observe(["r"], [answer[:1]])
    done, drafts = 1, []
    while done < len(answer):
        [draft] = drafter.propose(["r"], price, limit).tokens
        accepted = 0
        while accepted < len(draft) and draft[accepted] == answer[done + accepted]:
            accepted += 1
        drafter.observe(["r"], [answer[done : done + accepted + 1]])
        done += accepted + 1
        drafts.append(draft)
    drafter.remove("r")
    return drafts


def test_copies_from_the_prompt():
    prompt = text(0, 400)
    assert len(serve(NgramDrafter(0, 32), prompt[100:300], prompt)) < 20


def test_drafts_an_earlier_answer_for_its_tenant_only():
    drafter, answer = NgramDrafter(MIB, 32), text(1, 200)
    serve(drafter, answer, tenant="a")
    assert len(serve(drafter, answer, tenant="a")) < 25
    assert not any(serve(drafter, answer, tenant="b", price=0))


def test_follows_a_prediction():
    answer = text(2, 200)
    assert len(serve(NgramDrafter(0, 32), answer, prediction=answer)) < 12
