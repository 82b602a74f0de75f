"""Counts the drafts of one sequence, or of the whole simulated engine."""

from dataclasses import replace

from draftlane.speculation.methods import Speculation
from draftlane.speculation.stats import SpecDecodeStats


class DraftCounter:
    def __init__(self, speculation: Speculation | None) -> None:
        """Beside a model drafter, every simulated draft counts as the model's."""
        self._is_ngram = bool(speculation and speculation.ngram and not speculation.mixes_ngram)
        max_depth = speculation.max_depth if speculation else 0
        self._histogram = [0] * (max_depth + 1)
        self._drafted = 0

    def record(self, drafted: int, accepted: int) -> None:
        self._histogram[accepted] += 1
        self._drafted += drafted

    def stats(self) -> SpecDecodeStats:
        stats = SpecDecodeStats.from_histogram(self._histogram, self._drafted)
        if self._is_ngram:
            return replace(stats, ngram_drafted=stats.drafted, ngram_accepted=stats.accepted)
        return stats
