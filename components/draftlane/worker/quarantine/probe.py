"""A withdrawn worker's test of its own drafter."""

import asyncio

from draftlane.engines.base import Engine, EngineInfo, EngineRequest
from draftlane.speculation.stats import SpecDecodeStats

TOKENS = 48

_EASY_PROMPTS = (
    "The days of the week are Monday, Tuesday,",
    "The months of the year are January, February,",
    "def add(a, b):\n    return a + b\n\n\ndef subtract(a, b):\n",
    "Question: What is 12 plus 30?\nAnswer: Let us work it out step by step.",
    "Paris is the capital of France. Rome is the capital of Italy. Madrid is",
    "Dear customer,\n\nThank you for your order.",
    "Water boils at one hundred degrees Celsius, and it",
    "Here are the numbers from one to twenty: one, two, three,",
)
"""A sound drafter should do at least as well on these as on real traffic."""


async def probe(engine: Engine, info: EngineInfo) -> float:
    """The model's acceptance at depth 1. The prompts run together: some faults show only in a batch."""

    async def run(number: int, text: str) -> SpecDecodeStats:
        prompt = engine.encode(text)
        sampling = {
            "temperature": 0.0,
            "ignore_eos": True,
            "max_tokens": min(TOKENS, info.context_length - len(prompt)),
        }
        outputs = [
            output async for output in engine.generate(EngineRequest(f"probe-{number}", prompt, sampling))
        ]
        return outputs[-1].spec_decode or SpecDecodeStats()

    total = sum(await asyncio.gather(*(run(*each) for each in enumerate(_EASY_PROMPTS))), SpecDecodeStats())
    return total.by_source["engine"].accepted / max(total.steps, 1)
