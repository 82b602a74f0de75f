"""`check` and dry runs judge flags by a table. This holds each release's table to its real parser."""

import json
import shlex
from contextlib import redirect_stdout
from io import StringIO

import pytest

from dev.flag_table import TABLES
from draftlane.cli import check, main
from draftlane.engines.vllm.command_line import server_flags
from draftlane.engines.vllm.command_line.flag_problems import parser_problems
from draftlane.engines.vllm.command_line.flag_table import table_of
from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.engines.vllm.plan import capabilities
from draftlane.errors import UsageError
from tests.support import runner_v2
from tests.support.launch_lines import ACCEPTED, words_of, write_files
from tests.support.vllm_parser import ask_parser
from tests.unit.planning.specimens import model, write

VALUES = ([], ["2"], ["0.5"], ["8k"], ["auto"], ["None"], ["a", "b"], ["{}"], ['{"no_such_key": 1}'])
JUDGED_ELSEWHERE = {"config", "lora-modules", "mm-processor-device", *server_flags.REFUSED}
"""By other rules than a table's, or by the hardware."""


def trials(version):
    """Each flag with each kind of value, and with each of its choices."""
    specs = [spec for spec in table_of(version).specs.values() if spec.name not in JUDGED_ELSEWHERE]
    lines = [[f"--{spec.name}", *values] for spec in specs for values in VALUES]
    lines += [[f"--{spec.name}", choice] for spec in specs for choice in spec.choices]
    lines += [["--moe-backend", "Deep-GEMM"], ["--dtype", "FLOAT32"], ["--gpu_memory_u=1"]]
    return lines + [[spelling] for spec in specs for spelling in (*spec.aliases, *spec.negations)]


def fallback_line(words, hardware):
    with redirect_stdout(StringIO()) as output:
        check.run(*main.parse(["check", *words, "--hardware", hardware, "--json"]))
    return shlex.split(json.loads(output.getvalue())["vllm_command"].partition("vllm serve ")[2])


def is_refused(words, version):
    try:
        return any(parser_problems(read_flags(words), table_of(version)))
    except UsageError:
        return True


@pytest.fixture(scope="module", params=["0.32", pytest.param("0.35", marks=pytest.mark.thorough), "0.36"])
def vllm(request, tmp_path_factory):
    version, folder = request.param, tmp_path_factory.mktemp("flags")
    is_installed = version == capabilities.V0_32.version
    files = write_files(folder, write(folder / "target", model()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(capabilities.VERSION_VARIABLE, version)
        fallbacks = [
            fallback_line(words_of(line, files), "cpu" if is_installed else "cuda") for line in ACCEPTED
        ]
    flags = trials(version)
    env = {} if is_installed else runner_v2.environment(version)
    answer = ask_parser([*fallbacks, *(["MODEL", *words] for words in flags)], folder, env)
    refusals = iter(answer["refusals"])
    return {
        "version": version,
        "table": answer["table"],
        "fallbacks": {line: next(refusals) for line in ACCEPTED},
        "flags": list(zip(flags, refusals, strict=True)),
    }


def test_the_table_is_what_the_parser_gives(vllm):
    """If not, run dev/flag_table.py."""
    assert json.loads((TABLES / f"{vllm['version']}.json").read_text()) == vllm["table"]


def test_the_table_and_the_parser_refuse_the_same(vllm):
    disputed = {
        shlex.join(words): refusal
        for words, refusal in vllm["flags"]
        if is_refused(words, vllm["version"]) != bool(refusal)
    }
    assert disputed == {}


def test_the_parser_takes_each_line_to_fall_back_to(vllm):
    assert {line: refusal for line, refusal in vllm["fallbacks"].items() if refusal} == {}
