"""The real Codex CLI and Claude Code, from npm, make a tool round trip with the simulated engine.

They have an empty home and environment, and a network of nothing but loopback. The user's prompt scripts a
call that reads a file, and that file scripts the last answer, so only a whole round trip can end with it.
"""

import json
import re
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.support import network
from tests.support.api import say
from tests.support.processes import DRAFTLANE, SMALL_MODEL, Process, wait_for

pytestmark = pytest.mark.thorough

PACKAGES = ("@openai/codex@0.177.3", "@anthropic-ai/claude-code@2.1.358")
URL = "http://127.0.0.1:8000"
LAST_ANSWER = "The note says 4711."
TEMPLATE = """
{%- set has_result = messages | selectattr('role', 'eq', 'tool') | first is defined %}
{%- if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{%- for message in messages %}
  {%- set text = message.content or '' %}
  {%- if has_result and message.role != 'tool' %}{% set text = text | replace('<say>', '') %}{% endif %}
  {{- '<|im_start|>' + message.role + '\n' + text }}
  {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Each package has a native program, so none of their scripts need run."""
    if not shutil.which("npm"):
        pytest.skip("the agents come from npm")
    folder = tmp_path_factory.mktemp("npm")
    subprocess.run(["npm", "install", "--prefix", folder, "--ignore-scripts", *PACKAGES], check=True)
    return {
        "codex": next(
            path for path in folder.glob("node_modules/@openai/codex-*/**/codex") if path.is_file()
        ),
        "claude": next(folder.glob("node_modules/@anthropic-ai/claude-code-*/claude")),
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if reason := network.unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("server")
    (folder / "template.jinja").write_text(TEMPLATE)
    (folder / "keys.yaml").write_text("codex: dummy-codex\nclaude: dummy-claude\n")
    flags = ("--engine", "sim", "--served-model-name", "m")
    flags += ("--max-model-len", "131072")
    flags += ("--chat-template", folder / "template.jinja", "--api-keys-file", folder / "keys.yaml")
    flags += ("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--http-port", "8000")
    with ExitStack() as stack:
        namespace = network.Namespace(stack)
        namespace.run(network.IP, "link", "set", "lo", "up")
        command = (*namespace.enter, *DRAFTLANE, "serve", SMALL_MODEL, *flags)
        server = stack.enter_context(Process(*command, env={"HF_HUB_OFFLINE": "1"}))
        server.enter = namespace.enter
        wait_for(lambda: server.assert_alive() or "Ready" in server.log, "draftlane serve", seconds=600)
        yield server
        assert not re.findall(r"status=(?:400|5\d\d)|Traceback", server.log)


@pytest.fixture
def note(tmp_path):
    (tmp_path / "work").mkdir()
    path = tmp_path / "work/note.txt"
    path.write_text(say(LAST_ANSWER))
    return path


def scripted_call(name, **arguments):
    return say(f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>")


def run_agent(server, folder, *command, **variables):
    home = folder.with_name("home")
    home.mkdir()
    variables |= {"HOME": home, "PATH": "/usr/bin:/bin"}
    alone = ("env", "-i", "--chdir", folder, *(f"{name}={value}" for name, value in variables.items()))
    result = subprocess.run(
        [*server.enter, *alone, *command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def statuses(server, name):
    return re.findall(rf"key_name={name} method=POST path=\S+ status=(\d+)", server.log)


def test_codex_reads_a_file(programs, server, note):
    provider = f'{{name="Draftlane", base_url="{URL}/v1", env_key="DRAFTLANE_API_KEY", wire_api="responses"}}'
    command = (programs["codex"], "exec", "--skip-git-repo-check", "--model", "m")
    command += ("-c", "model_provider=draftlane", "-c", f"model_providers.draftlane={provider}")
    prompt = scripted_call("exec_command", cmd=f"cat {note.name}", login=False)
    assert run_agent(server, note.parent, *command, prompt, DRAFTLANE_API_KEY="dummy-codex") == LAST_ANSWER
    assert statuses(server, "codex") == ["200", "200"]


def test_claude_code_reads_a_file(programs, server, note):
    command = (programs["claude"], "--print", "--model", "m", scripted_call("Read", file_path=str(note)))
    variables = {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_AUTH_TOKEN": "dummy-claude"}
    variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] = "m"
    assert run_agent(server, note.parent, *command, **variables) == LAST_ANSWER
    assert len(statuses(server, "claude")) >= 2
    assert set(statuses(server, "claude")) == {"200"}
