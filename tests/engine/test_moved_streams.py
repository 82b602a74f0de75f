"""On real vLLM, a stream that has moved goes on as it would have, and no answer escapes its grammar."""

import pickle
import re

import pytest

from tests.support import runner_v2, warm
from tests.support.checkpoints import write_pair
from tests.support.checkpoints.tokenizer import END
from tests.support.moved_streams import END_THINK, THINK, add_thinking_marks

PROMPT = list(b"abcdefghijklmnopqrstuvwxyz abcd")
ALMOST_A_BLOCK = (PROMPT * 5)[-126:]
"""A moved stream finds its own answer in the prefix cache, and is prefilled in several chunks."""
LETTERS = list(b"efgh")
CODE = {"regex": "[0-9]{2}-[A-Z]{2}-[0-9]"}
ON_GUIDANCE = {"json": {"type": "integer", "minimum": 10**6, "maximum": 2**64 - 1}}
UNDECIDED = {"reasoning_ended": False}
THINKS_ONCE = {"logit_bias": {THINK: 100}, "repetition_penalty": 1e6, "thinking_token_budget": 3}


def request(prompt=PROMPT, structure=None, reasoning=None, drafts=True, **sampling):
    return {
        "prompt": prompt,
        "sampling": {"temperature": 0, "max_tokens": 14} | sampling,
        "structure": structure,
        "reasoning": reasoning or {},
        "drafts": drafts and "logit_bias" not in sampling,
    }


REQUESTS = {
    "plain": request(ALMOST_A_BLOCK),
    "frequency": request(allowed_token_ids=LETTERS, frequency_penalty=2, logit_bias={ord("e"): 9}),
    "presence": request(allowed_token_ids=LETTERS, presence_penalty=2, frequency_penalty=2),
    "seed": request(ALMOST_A_BLOCK, drafts=False, temperature=2, seed=7, ignore_eos=True),
    "min_tokens": request(min_tokens=9, logit_bias={END: 100}),
    "bad_words": request(allowed_token_ids=LETTERS, logit_bias={ord("e"): 100}, bad_words=["ee"]),
    "repetition": request(
        logit_bias={ord("e"): 100}, repetition_detection={"max_pattern_size": 1, "min_count": 10}
    ),
    "budget": request([*PROMPT, THINK], thinking_token_budget=5),
    "xgrammar": request(structure=CODE, reasoning={"reasoning_ended": True}),
    "guidance": request(structure=ON_GUIDANCE, reasoning={"reasoning_ended": True}),
    "does not think": request(structure=CODE, reasoning=UNDECIDED),
    "quotes the mark": request([THINK, END, *PROMPT], structure=CODE),
    "opens a thought": request(structure=CODE, reasoning=UNDECIDED, **THINKS_ONCE),
    "is in a thought": request([*PROMPT, THINK], structure=CODE, thinking_token_budget=4),
    "would end in its thought": request(
        [*PROMPT, THINK], structure=CODE, thinking_token_budget=4, logit_bias={END: 100}
    ),
    "may not think": request([*PROMPT, THINK, END_THINK], structure=CODE, logit_bias={THINK: 100}),
}
FLAGS = "--reasoning-parser qwen3 --dtype float32 --max-model-len 256 --max-num-seqs 16"
FLAGS += " --max-num-batched-tokens 96 --kv-cache-memory-bytes 100M"
ENGINES = [
    "v1 ngram agg",
    "0.36 ngram agg",
    *(
        pytest.param(each, marks=pytest.mark.thorough)
        for each in (
            "v1 eagle3 prefill decode",
            "v1 off agg",
            "0.36 ngram prefill decode",
            "0.35 eagle3 agg",
        )
    ),
]


@pytest.fixture(scope="module", params=ENGINES)
def job(request, tmp_path_factory):
    release, method, *roles = request.param.split()
    folder = tmp_path_factory.mktemp("moved")
    pair = write_pair("ngram" if method == "off" else method, folder)
    add_thinking_marks(pair.target)
    words = [pair.target, "--speculate", *([method] if method == "off" else [pair.speculate, "--depth", "3"])]
    words += FLAGS.split()
    path = folder / "job.pickle"
    path.write_bytes(pickle.dumps({"words": words, "roles": roles, "requests": REQUESTS}))
    env = {} if release == "v1" else runner_v2.environment(release) | runner_v2.OVERLAP
    warm.run("tests.support.moved_streams", path, env=env)
    return pickle.loads(path.read_bytes())


def whole(job, name):
    return job["answers"][name]["whole"]["tokens"]


@pytest.mark.parametrize("name", REQUESTS)
def test_a_moved_stream_writes_the_rest_of_the_same_answer(job, name):
    answers = job["answers"][name]
    assert len(answers["moved"]) >= 2
    for cut, rest in answers["moved"]:
        assert rest["tokens"] == whole(job, name)[cut:], cut
        assert rest["finish_reason"] == answers["whole"]["finish_reason"]


def test_the_options_shaped_those_answers(job):
    assert set(whole(job, "frequency")) == set(LETTERS)
    assert whole(job, "min_tokens").index(END) == 9
    assert whole(job, "bad_words").count(ord("e")) == 7
    assert len(whole(job, "repetition")) == 10
    assert whole(job, "budget").index(END_THINK) == 5


def test_a_moved_stream_gets_drafts_and_kv(job):
    rests = [rest for _, rest in job["answers"]["plain"]["moved"]]
    assert any(rest["accepted"] for rest in rests) == ("off" not in job["words"])
    assert any(rest["transferred"] for rest in rests) == ("prefill" in job["roles"])


@pytest.mark.parametrize(
    ("name", "thought"),
    [
        ("does not think", ""),
        ("quotes the mark", ""),
        ("may not think", ""),
        ("opens a thought", f"{THINK:c}.{{3}}{END_THINK:c}"),
        ("would end in its thought", f".{{4}}{END_THINK:c}"),
        ("is in a thought", f".{{4}}{END_THINK:c}"),
    ],
)
def test_an_answer_obeys_its_grammar_whether_or_not_it_thinks(job, name, thought):
    text = "".join(map(chr, whole(job, name)))
    assert re.fullmatch(f"{thought}{CODE['regex']}{END:c}", text, re.DOTALL), text
