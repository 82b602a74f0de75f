"""Reads an upstream worker's chunks: their tokens, where the answer ends, and the tokens a step. Pure."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from draftlane.cluster.messages import Json
from draftlane.engines.base import EngineDeadError, EngineOutput, EngineRequest, InvalidRequest, Logprob
from draftlane.speculation.stats import SpecDecodeStats

_LONGEST_STEP = 33
"""A longer chunk is several steps that the upstream worker sent together."""


class StepCounter:
    """An engine sends a chunk a step. It does not say how many tokens it drafted, so `depth` stands in."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._longest = _LONGEST_STEP if depth else 1
        self._histogram = [0] * (depth + 1)
        self._drafted = 0

    def record(self, tokens: int) -> None:
        while tokens:
            accepted = min(tokens, self._longest) - 1
            self._histogram += [0] * (accepted + 1 - len(self._histogram))
            self._histogram[accepted] += 1
            self._drafted += max(self._depth, accepted)
            tokens -= accepted + 1

    def stats(self) -> SpecDecodeStats:
        return SpecDecodeStats.from_histogram(self._histogram, self._drafted)


class Choice:
    """It ends at a stop string or token itself, because the frontend reads no report after one."""

    def __init__(
        self, request: EngineRequest, index: int, tokenizer: Tokenizer, depth: int, totals: StepCounter
    ) -> None:
        self._index, self._tokenizer, self._totals = index, tokenizer, totals
        sampling = request.sampling
        self._wants_logprobs = sampling.get("logprobs") is not None
        self._min_tokens = sampling.get("min_tokens", 0) - request.resumed
        self._stop_tokens = frozenset(sampling.get("stop_token_ids", ()))
        self._stop_strings: Sequence[str] = sampling.get("stop", ())
        self._text = DecodeStream(skip_special_tokens=sampling.get("skip_special_tokens", True))
        self._tail = ""
        self._steps = StepCounter(depth)
        self._generated = self._cached_prompt_tokens = 0

    def read(self, chunk: Json) -> EngineOutput:
        tokens, finish_reason = chunk.get("token_ids") or [], _finish_reason(chunk)
        steps_tokens = len(tokens) if self._generated else max(len(tokens) - 1, 0)  # Prefill gives the first.
        self._steps.record(steps_tokens)
        self._totals.record(steps_tokens)
        for count, token in enumerate(tokens, start=1):
            self._generated += 1
            if self._stops_at(token):
                tokens, finish_reason = tokens[:count], "stop"
                break
        usage = chunk.get("completion_usage")
        if usage:
            self._cached_prompt_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return EngineOutput(
            self._index,
            tokens,
            self._logprobs(chunk, tokens) if self._wants_logprobs else None,
            cached_prompt_tokens=self._cached_prompt_tokens,
            finish_reason=finish_reason,
            spec_decode=self._steps.stats() if finish_reason else None,
        )

    def _stops_at(self, token: int) -> bool:
        has_stop_string = bool(self._stop_strings) and self._completes_stop_string(token)
        return self._generated > self._min_tokens and (has_stop_string or token in self._stop_tokens)

    def _completes_stop_string(self, token: int) -> bool:
        before = self._tail
        text = before + (self._text.step(self._tokenizer, token) or "")
        self._tail = text[-max(map(len, self._stop_strings)) :]
        return any(stop in text[max(len(before) - len(stop) + 1, 0) :] for stop in self._stop_strings)

    def _logprobs(self, chunk: Json, tokens: Sequence[int]) -> list[list[Logprob]]:
        chosen = chunk.get("log_probs") or []
        if len(chosen) < len(tokens):
            raise InvalidRequest("`logprobs` cannot be honoured: this lane's engine sends none.")
        likeliest = chunk.get("top_logprobs") or [[]] * len(tokens)
        return [self._candidates(*each) for each in zip(tokens, chosen, likeliest, strict=False)]

    def _candidates(self, token: int, logprob: float, likeliest: Sequence[Json]) -> list[Logprob]:
        """In vLLM's order: the chosen token, then the others from the likeliest down."""
        logprobs = {token: logprob} | {each["token_id"]: each["logprob"] for each in likeliest}
        ranked = sorted(logprobs, key=logprobs.__getitem__, reverse=True)
        return [
            Logprob(each, self._tokenizer.decode([each], False), logprobs[each], ranked.index(each) + 1)
            for each in dict.fromkeys([token, *ranked])
        ]


def _finish_reason(chunk: Json) -> str | None:
    reason = chunk.get("finish_reason")
    if reason is None or reason == "length":
        return reason
    if reason in ("stop", "eos"):
        return "stop"
    if reason in ("cancelled", "abort"):  # Not by us, or we would not be reading. It is shutting down.
        raise EngineDeadError
    if isinstance(reason, dict):  # TensorRT-LLM's way to refuse a request.
        raise InvalidRequest(f"This lane's engine refused the request: {reason.get('error')}")
    raise RuntimeError(f"The upstream worker ended a request with {reason!r}.")
