"""vLLM's n-gram proposer and Arctic's suffix cache, as drafters for the replay, with their grids."""

from itertools import product
from types import SimpleNamespace

import numpy as np

from draftlane.tuning.estimate.replay import MAX_DEPTH, Counts, replay
from draftlane.tuning.estimate.tokenizer import Turn

LOOKUPS = ((1, 8), (2, 4), (2, 16), (3, 8), (4, 16), (5, 5), (8, 32))
"""Pairs of prompt_lookup_min and prompt_lookup_max. vLLM's default is (5, 5)."""
DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, MAX_DEPTH)
TREE_DEPTHS = (24, 48)
SPEC_FACTORS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
MIN_PROBABILITIES = (0.03, 0.1, 0.2, 0.35, 0.55)


class Peer:
    """Keeps the request's tokens in an array, as vLLM's runner does."""

    def start(self, turn: Turn) -> None:
        self.tokens = np.zeros(len(turn.prompt) + len(turn.answer), np.int32)
        self.length = len(turn.prompt)
        self.tokens[: self.length] = turn.prompt

    def observe(self, tokens: list[int]) -> None:
        self.tokens[self.length : self.length + len(tokens)] = tokens
        self.length += len(tokens)

    def finish(self) -> None:
        pass


class VllmNgram(Peer):
    def __init__(self, lookup_min: int, lookup_max: int) -> None:
        from vllm.v1.spec_decode.ngram_proposer import NgramProposer

        config = SimpleNamespace(
            speculative_config=SimpleNamespace(
                prompt_lookup_min=lookup_min, prompt_lookup_max=lookup_max, num_speculative_tokens=MAX_DEPTH
            ),
            model_config=SimpleNamespace(max_model_len=1 << 18),
            scheduler_config=SimpleNamespace(max_num_seqs=1),
            parallel_config=SimpleNamespace(tensor_parallel_size=1),
        )
        self.proposer = NgramProposer(config)

    def observe(self, tokens: list[int]) -> None:
        """A shallower draft is the start of the deepest one, so one call serves every depth."""
        super().observe(tokens)
        [self.deepest] = self.proposer.propose(
            MAX_DEPTH, [tokens], np.array([self.length]), self.tokens[None]
        )

    def draft(self, setting: int) -> list[int]:
        return self.deepest[:setting]


class ArcticSuffix(Peer):
    def __init__(self, tree_depth: int) -> None:
        from arctic_inference.suffix_decoding import SuffixDecodingCache

        self.cache = SuffixDecodingCache(max_tree_depth=tree_depth, max_cached_requests=10_000)
        self.tree_depth = tree_depth
        self.request_id = 0

    def start(self, turn: Turn) -> None:
        super().start(turn)
        self.request_id += 1
        self.cache.start_request(self.request_id, self.tokens[: self.length])

    def observe(self, tokens: list[int]) -> None:
        super().observe(tokens)
        self.cache.add_active_response(self.request_id, tokens)
        self.context = self.tokens[max(0, self.length - self.tree_depth) : self.length]

    def draft(self, setting: tuple[float, float]) -> list[int]:
        factor, min_probability = setting
        draft = self.cache.speculate(
            self.request_id, self.context, MAX_DEPTH, max_spec_factor=factor, min_token_prob=min_probability
        )
        return draft.token_ids

    def finish(self) -> None:
        self.cache.stop_request(self.request_id)


def replay_ngram(turns: list[Turn]) -> dict[str, Counts]:
    return {
        f"lookup {low} to {high}, depth {depth}": counts
        for low, high in LOOKUPS
        for depth, counts in replay(VllmNgram(low, high), DEPTHS, turns).items()
    }


def replay_suffix(turns: list[Turn]) -> dict[str, Counts]:
    settings = list(product(SPEC_FACTORS, MIN_PROBABILITIES))
    return {
        f"tree depth {tree_depth}, factor {factor}, min probability {probability}": counts
        for tree_depth in TREE_DEPTHS
        for (factor, probability), counts in replay(ArcticSuffix(tree_depth), settings, turns).items()
    }
