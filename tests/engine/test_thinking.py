"""What the frontend makes of a constrained answer. test_moved_streams.py has the engine's side of it."""

import itertools

import pytest

from tests.support.api import CHAT, say
from tests.support.processes import serve
from tests.support.reasoner import write_reasoner
from tests.support.replies import RESPONSES, SAVE, SCHEMA, Reply, ask

SIM = ("--engine", "sim", "--served-model-name", "m", "--sim-step-ms", "0")
SAVED = ('{"text": "milk"}',)


@pytest.mark.parametrize("parser", ["qwen3", "deepseek_r1"])
def test_a_constrained_answer_is_content_whether_or_not_it_thinks(parser, tmp_path):
    schema = {"name": "note", "schema": SCHEMA}
    formats = {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": schema}},
        RESPONSES: {"text": {"format": {"type": "json_schema", **schema}}},
    }
    note = '{"text": "a </think> b"}'
    with serve(write_reasoner(tmp_path), *SIM, "--reasoning-parser", parser) as server:
        for path, stream in itertools.product(formats, (False, True)):
            plain = ask(server, path, "m", f"What is <think>? {say(note)}", stream=stream, **formats[path])
            assert plain == Reply(note), (path, stream)
            thought = ask(server, path, "m", say("<think>Hm.</think>{}"), stream=stream, **formats[path])
            assert thought == Reply("{}", "Hm."), (path, stream)
            forced = {"tools": [SAVE[path]], "tool_choice": "required", "stream": stream}
            call = say('[{"name": "save", "parameters": {"text": "milk"}}]')
            assert ask(server, path, "m", call, **forced).calls == SAVED, (path, stream)
