"""What the measuring commands send, as a server takes it."""

from dataclasses import replace

import pytest

from draftlane.errors import UsageError
from draftlane.tuning.child_server import IDLE_TOOL_PARSER, serving
from draftlane.tuning.context_fit import prompts_that_fit
from draftlane.tuning.lanes import only_lane
from draftlane.tuning.load import run_trial
from draftlane.tuning.prompts import Prompt
from tests.support.processes import SMALL_MODEL

TEMPLATE = "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}{{ messages[0].content }}"


def of_words(count):
    return Prompt(f"{count} words", ({"role": "user", "content": " word" * count},))


async def test_tools_are_rendered_and_count_towards_the_context(tmp_path):
    (tmp_path / "tools.jinja").write_text(TEMPLATE)
    flags = ["--engine", "sim", "--sim-step-ms", "1", "--max-model-len", "64"]
    flags += ["--tool-call-parser", IDLE_TOOL_PARSER, "--chat-template", str(tmp_path / "tools.jinja")]
    tool = {"type": "function", "function": {"name": "area", "description": " word" * 20}}
    short, exact, over, huge = map(of_words, (34, 54, 55, 400_000))
    with_tool = replace(short, tools=(tool,))
    one_over = replace(of_words(35), tools=(tool,))

    odd = Prompt("odd", ({"role": "user", "content": 7},))

    async with serving(SMALL_MODEL, flags) as client:
        lane = await only_lane(client)
        prompts = [short, with_tool, one_over, exact, over, huge, odd]
        fitting = await prompts_that_fit(lane, prompts, max_tokens=10)
        assert fitting == [short, with_tool, exact]
        assert await prompts_that_fit(lane, prompts, max_tokens=10, context_length=50) == [short]
        with pytest.raises(UsageError, match=r"No prompt is left.*no room for 10 tokens"):
            await prompts_that_fit(lane, [over], max_tokens=10)

        trial = await run_trial(client, fitting, 3, {"model": SMALL_MODEL, "max_tokens": 10})
        assert trial.tokens == 30
