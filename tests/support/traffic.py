"""Load that goes on through a fault, with every answer checked against what an undisturbed worker says."""

import asyncio
import itertools
import json
import threading
import time
from collections import Counter
from dataclasses import dataclass
from functools import cache

import aiohttp
from tokenizers import Tokenizer

from draftlane.engines.base import EngineRequest
from draftlane.engines.sim.text import TextGenerator
from draftlane.engines.tokenizer import tokenizer_folder
from tests.support.api import COMPLETIONS
from tests.support.processes import SMALL_MODEL, wait_for

HUNG_SECONDS = 90


@dataclass
class Outcome:
    started: float
    verdict: str = "running"
    """Then: whole, error (the client was told), refused (no connection), cut, wrong or hung."""
    detail: str = ""
    text: str = ""
    longest_gap: float = 0.0


@cache
def _author():
    return TextGenerator(Tokenizer.from_file(str(tokenizer_folder(SMALL_MODEL) / "tokenizer.json")), 2)


def simulated_answer(prompt, tokens):
    [source] = _author().continuations(EngineRequest("", prompt, {}))
    return _author().decode(list(itertools.islice(source, tokens)))


class Traffic:
    """`streams` long answers at all times, and a short one after another beside them.

    Where `expect` returns None, any text will do, and only the tokens are counted.
    """

    def __init__(
        self,
        *urls,
        streams=16,
        tokens=120,
        prompts=10_000,
        expect=simulated_answer,
        keep_alive=False,
        headers=None,
        **options,
    ):
        self._keep_alive, self._headers = keep_alive, headers
        self.urls, self.outcomes, self.received = list(urls), [], 0
        self._streams, self._tokens, self._expect = streams, tokens, expect
        self._options = {"model": "m", "temperature": 0, "ignore_eos": True, **options}
        self._prompts = itertools.cycle(range(prompts))
        self._stopping = False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    @staticmethod
    def prompt(number):
        return [1000 + number, *range(300, 308)]

    def __enter__(self):
        self._thread.start()
        try:
            self.wait_until_streaming()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()

    def wait_until_streaming(self):
        def streaming():
            assert self.received or len(self.outcomes) < 20 * self._streams, self.failures()
            return sum(each.verdict == "running" and bool(each.text) for each in self.outcomes)

        wait_for(lambda: streaming() >= 0.9 * self._streams, "the streams", seconds=120)

    def wait_for_new_answers(self, count=5):
        """Of requests that are sent from now on."""
        now = time.monotonic()
        wait_for(lambda: self.verdicts(since=now)["whole"] >= count, "new answers")

    def verdicts(self, since=0.0):
        return Counter(each.verdict for each in self.outcomes if each.started >= since)

    def failures(self):
        return Counter((each.verdict, each.detail) for each in self.outcomes if each.verdict != "whole")

    async def _run(self):
        timeout = aiohttp.ClientTimeout(sock_read=HUNG_SECONDS)
        connector = aiohttp.TCPConnector(limit=0, force_close=not self._keep_alive)
        async with aiohttp.ClientSession(
            connector=connector, timeout=timeout, headers=self._headers
        ) as session:
            lengths = [*[self._tokens] * self._streams, 4]
            await asyncio.gather(*(self._client(session, *each) for each in enumerate(lengths)))

    async def _client(self, session, number, tokens):
        while not self._stopping:
            self.outcomes.append(outcome := Outcome(time.monotonic()))
            number += 1
            try:
                verdict = await self._ask(session, self.urls[number % len(self.urls)], tokens, outcome)
            except TimeoutError:
                verdict = "hung"
            except aiohttp.ClientError as error:
                verdict, outcome.detail = "cut" if outcome.text else "refused", type(error).__name__
            outcome.verdict, outcome.text = verdict, ""
            await asyncio.sleep(0.05)

    async def _ask(self, session, url, tokens, outcome):
        prompt = self.prompt(next(self._prompts))
        body = {"prompt": prompt, "max_tokens": tokens, "stream": True, **self._options}
        expected, usage, last = self._expect(prompt, tokens), {}, time.monotonic()
        async with session.post(
            url + COMPLETIONS, json=body | {"stream_options": {"include_usage": True}}
        ) as reply:
            if reply.status != 200:
                outcome.detail = f"{reply.status} {await reply.text()}"
                return "error"
            async for line in reply.content:
                if line.startswith(b"data: [DONE]"):
                    counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
                    exact = (len(prompt), tokens * self._options.get("n", 1))
                    if counts == exact and expected in (None, outcome.text):
                        self.received += tokens
                        return "whole"
                    outcome.detail = (
                        f"{len(outcome.text)} of {len(expected or '')} characters, usage {counts}"
                    )
                    return "wrong"
                if line.startswith(b"data: "):
                    chunk, now = json.loads(line[6:]), time.monotonic()
                    outcome.longest_gap, last = max(outcome.longest_gap, now - last), now
                    if "error" in chunk:
                        outcome.detail = chunk["error"]["message"]
                        return "error" if expected is None or expected.startswith(outcome.text) else "wrong"
                    outcome.text += "".join(each["text"] for each in chunk["choices"] if each["index"] == 0)
                    usage = chunk.get("usage") or usage
        return "cut"
