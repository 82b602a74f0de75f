"""A launch line with LoRA adapters on real vLLM, on both model runners."""

import shutil
from pathlib import Path
from uuid import uuid4

import pytest
from safetensors.numpy import load_file, save_file

from tests.support import runner_v2
from tests.support.api import CHAT, COMPLETIONS, answer, post, user
from tests.support.checkpoints import targets
from tests.support.checkpoints.adapters import write_adapter
from tests.support.processes import serve
from tests.support.vllm_server import AS_JSON, fallback_server

CONFIG = """\
served-model-name: [m, alias]
dtype: float32
max-model-len: 512
max-num-seqs: 4
max-num-queued-reqs: 4
depth: 4
enable-lora: true
max-loras: 2
lora-modules: [sql={folder}/sql, chat={folder}/chat, idle={folder}/idle]
chat-template: "{{{{ greeting }}}}{{% for each in messages %}}{{{{ each.content }}}}{{% endfor %}}"
default-chat-template-kwargs: {{greeting: Hello}}
"""
NAMES = ("m", "sql", "chat")
V2 = {"v2": (None, {}, ()), "async-on-two-ranks": ("0.36", runner_v2.OVERLAP, ("--tensor-parallel-size", 2))}
SLOW_STEPS = {"DRAFTLANE_STALL_SECONDS": "120"}


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    for name in NAMES[1:]:
        write_adapter(folder / name)
    write_adapter(folder / "idle", lora_alpha=0)
    (folder / "serve.yaml").write_text(CONFIG.format(folder=folder))
    return targets.llama(folder), "--config", folder / "serve.yaml"


@pytest.fixture(
    scope="module", params=["v1", *(pytest.param(each, marks=pytest.mark.thorough) for each in V2)]
)
def server(request, line):
    version, overlap, flags = V2.get(request.param, (None, None, ()))
    env = {} if overlap is None else runner_v2.environment(version) | overlap
    with serve(*line, *flags, env=SLOW_STEPS | env) as server:
        yield server


def complete(server, model, prompt="Say: abc", max_tokens=24, **options):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return answer(server, COMPLETIONS, model=model, **body, **options)


def text(server, model, **options):
    return complete(server, model, **options)["choices"][0]["text"]


def test_each_adapter_writes_its_own_text_with_drafts_or_without(server):
    plain = {name: text(server, name, speculation={"enabled": False}) for name in NAMES}
    assert len(set(plain.values())) == len(NAMES)
    for name in NAMES:
        prediction = {"type": "content", "content": plain[name]}
        fast = complete(server, name, prediction=prediction, speculation={"report": True})
        assert (fast["model"], fast["choices"][0]["text"]) == (name, plain[name])
        assert fast["speculation"]["accepted"]


def test_a_prompt_is_cached_for_one_name_only(server):
    prompt = uuid4().hex * 5

    def is_cached(name):
        usage = complete(server, name, prompt, max_tokens=1)["usage"]
        return bool((usage["prompt_tokens_details"] or {}).get("cached_tokens"))

    asked = [is_cached(name) for name in ("m", "sql", "chat", "sql", "alias")]
    assert asked == [False, False, False, True, True]


def test_an_answer_is_remembered_for_one_name_only(server):
    """`idle` writes what the model writes, so a shared memory would draft all of it."""
    options = {"frequency_penalty": 2, "cache_salt": uuid4().hex, "speculation": {"report": True}}
    first, *again, base = (complete(server, name, **options) for name in ("idle", "idle", "idle", "m"))
    assert base["choices"] == first["choices"]
    remembered = min(each["speculation"]["steps"] for each in again)
    assert 2 * remembered < min(first["speculation"]["steps"], base["speculation"]["steps"])


def test_the_templates_default_arguments_apply_and_a_request_may_change_them(server):
    def tokens(**options):
        return bytes(answer(server, "/tokenize", model="sql", messages=user("!"), **options)["tokens"])

    assert tokens() == b"Hello!"
    assert tokens(chat_template_kwargs={"greeting": "Hi"}) == b"Hi!"


def test_a_full_queue_is_a_503_as_in_vllm(server):
    status, _, refusal = post(server, COMPLETIONS, model="m", prompt="abc", n=5, max_tokens=2)
    assert (status, "--max-num-queued-reqs" in refusal["error"]["message"]) == (503, True)


@pytest.mark.thorough
def test_an_adapter_writes_what_its_merged_weights_write(server, line, tmp_path):
    merged = Path(shutil.copytree(line[0], tmp_path / "merged"))
    weights = load_file(merged / "model.safetensors")
    for name, change in write_adapter(tmp_path / "sql").items():
        weights[name] += change
    save_file(weights, merged / "model.safetensors", metadata={"format": "pt"})
    with serve(merged, "--served-model-name", "m", "--dtype", "float32", "--speculate", "off") as reference:
        assert text(server, "sql") == text(reference, "m")


@pytest.mark.thorough
@pytest.mark.parametrize("server", ["v1"], indirect=True)
def test_the_line_that_check_prints_runs_and_gives_the_same_answers(server, line):
    with fallback_server(*line) as theirs:
        for name in (*NAMES, "alias"):
            body = {"model": name, "messages": user("abc"), "max_tokens": 24, "temperature": 0}
            ours, expected = (answer(each, CHAT, headers=AS_JSON, **body) for each in (server, theirs))
            assert ours["model"] == expected["model"]
            assert ours["choices"][0]["message"]["content"] == expected["choices"][0]["message"]["content"]
