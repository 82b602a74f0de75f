"""What an upstream worker's model card says, and whether that worker can be a lane. Pure."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from draftlane.cluster.messages import Json
from draftlane.errors import DraftlaneError
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method, Speculation

_USUAL_BATCH_SIZE = 256
"""For routing's estimates, where the card has no limit."""

_METHODS = {
    **{method.value: method for method in Method},
    "standalone": Method.DRAFT,
    "draft_target": Method.DRAFT,
    "draft_model": Method.DRAFT,
    "frozen_kv_mtp": Method.MTP,
}
"""By the engines' names, in lower case. SGLang's EAGLE is not here, because it also stands for MTP."""

_FRAMEWORKS = {"sglang_generate": "sglang", "vllm_inference_v1_generate": "vllm", "token_budget": "trtllm"}
"""A card does not name its engine. The first of these keys in its runtime data gives it away."""


@dataclass(frozen=True)
class ModelCard:
    model: str
    framework: str | None
    context_length: int
    block_size: int
    kv_blocks: int
    max_batch_size: int
    tool_call_parser: str | None
    reasoning_parser: str | None
    tokenizer_file: str | None
    tokenizer_checksum: str | None
    method: str | None
    """As the engine calls it. None if it does not speculate."""
    depth: int
    publishes_kv_events: bool
    hashes_token_pairs: bool
    """With EAGLE, SGLang keys its cache by pairs of tokens, and the frontend must hash prompts likewise."""

    @classmethod
    def parse(cls, card: Json) -> Self:
        _check_role(card)
        config = card["runtime_config"]
        data = config.get("runtime_data") or {}
        speculation = data.get("spec_decode") or {}
        tokenizer: Json = next(iter((card.get("tokenizer") or {}).values()), {})
        return cls(
            model=card["display_name"],
            framework=next((name for key, name in _FRAMEWORKS.items() if key in data), None),
            context_length=_context_length(card),
            block_size=card["kv_cache_block_size"],
            kv_blocks=config.get("total_kv_blocks") or 0,
            max_batch_size=config.get("max_num_seqs") or _USUAL_BATCH_SIZE,
            tool_call_parser=config.get("tool_call_parser"),
            reasoning_parser=config.get("reasoning_parser"),
            tokenizer_file=PurePosixPath(tokenizer["path"]).name if tokenizer else None,
            tokenizer_checksum=tokenizer.get("checksum"),
            method=speculation.get("method", "unknown") if speculation else None,
            depth=speculation.get("nextn", 0),
            # With data parallelism each rank has a cache, and a lane's worker stands for one.
            publishes_kv_events=config.get("kv_event_publishing_enabled") is not False
            and config.get("data_parallel_size", 1) == 1,
            hashes_token_pairs=config.get("enable_eagle", False),
        )

    @property
    def remembers_for_all(self) -> bool:
        """SGLang's n-gram drafter has one trie for the text of all requests, and cannot do without it."""
        return self.framework == "sglang" and (self.method or "").lower() == Method.NGRAM

    def speculation(self, expected: SpeculativeArgs) -> Speculation | None:
        """`expected` is what `--speculate` said. It adds the drafter's name, which a card does not have."""
        method = _METHODS.get((self.method or "").lower())
        if self.method is None:
            agrees = expected.method in ("auto", "off")
        else:
            agrees = expected.method in ("auto", method) or (method is None and expected.method != "off")
        if not agrees:
            runs = f"speculates with {self.method}" if self.method else "does not speculate"
            raise DraftlaneError(
                f"--speculate is {expected}, but the upstream worker {runs}. "
                "Its own flags choose the drafter, so change those, or drop --speculate."
            )
        if self.method is None:
            return None
        if isinstance(expected.method, Method):
            method = expected.method
        return Speculation(method or Method.DRAFT, expected.drafter, self.depth, self.depth)


def _check_role(card: Json) -> None:
    role = card.get("worker_type") or "aggregated"
    if role != "aggregated":
        raise DraftlaneError(f"The upstream worker is a {role} worker, and a lane needs an aggregated one.")
    if "Chat" not in card["model_type"] and "Completions" not in card["model_type"]:
        raise DraftlaneError(f"The upstream worker serves {card['model_type']}, and a lane generates text.")
    if card["model_input"] != "Tokens":
        raise DraftlaneError(
            f"The upstream worker takes {card['model_input']}, and a lane sends tokens. "
            "Start it without --use-sglang-tokenizer or --use-vllm-tokenizer."
        )


def _context_length(card: Json) -> int:
    """The token budget leaves out what a speculating SGLang reserves for drafts."""
    config = card["runtime_config"]
    budget = (config.get("runtime_data") or {}).get("token_budget") or {}
    length = budget.get("combined_limit") or config.get("context_length") or card.get("context_length")
    length = length or card.get("architectural_max_context_length")
    if not length:
        raise DraftlaneError("The upstream worker's card has no context length. Give that worker one.")
    return int(length)
