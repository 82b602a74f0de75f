"""Names whatever a command skips or leaves out, in one warning for each cause."""

import logging
from collections import defaultdict
from collections.abc import Collection
from itertools import accumulate, islice

log = logging.getLogger(__name__)

_MAX_CAUSES = 20
_MAX_CHARACTERS = 300


class Notes:
    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, cause: str, place: str) -> None:
        self._places[cause][place] = None

    def sentences(self) -> list[str]:
        found = [f"{cause}: {list_places(places)}." for cause, places in self._places.items()]
        if len(found) > _MAX_CAUSES:
            found[_MAX_CAUSES:] = [f"There are {len(found) - _MAX_CAUSES} more such warnings."]
        return found

    def warn(self) -> None:
        for sentence in self.sentences():
            log.warning("%s", sentence)


def list_places(places: Collection[str]) -> str:
    count = max(1, sum(length <= _MAX_CHARACTERS for length in accumulate(map(len, places))))
    text = "; ".join(islice(places, count))
    return f"{text} and {len(places) - count} more" if len(places) > count else text
