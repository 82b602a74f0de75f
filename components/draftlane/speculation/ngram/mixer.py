"""A softmax regression over the sources' candidates and "none of them", learned online with AdaGrad."""

import math

import numpy as np
from numpy.typing import NDArray

from draftlane.speculation.ngram.chain import expected_token
from draftlane.speculation.ngram.corpus import NO_TOKEN, slot_at
from draftlane.speculation.ngram.features import MAX_FEATURES, WEIGHTS, describe
from draftlane.speculation.ngram.native import Record, address_of, kernel, record_at, struct
from draftlane.speculation.ngram.priors import MODEL_PRIORS, PRIORS
from draftlane.speculation.ngram.source import MATCHES, SOURCES, look_up

_MAX_CANDIDATES = 5
_LEARNING_RATE = 0.2
_INITIAL_SQUARES = 0.25
_PRIOR_SQUARES = 4.0
_MAX_SQUARES = 400.0
"""Caps AdaGrad's sum of squared gradients, so that the weights keep following the traffic."""
_MIN_GRADIENT = 0.04

_CANDIDATE = struct(
    token=np.int64,
    backers=np.int64,  # a bit for each source whose cursor or longest match names it
    probability=np.float64,
    feature_count=np.int64,
    features=(np.uint32, MAX_FEATURES),
)
_WEIGHT = struct(value=np.float32, squares=np.float32)
_MIXER = struct(
    matches=(MATCHES, SOURCES),
    candidate_count=np.int64,
    candidates=(_CANDIDATE, _MAX_CANDIDATES),
    weights=np.int64,  # address
)
mixer_at = record_at(_MIXER)
_weight_at = record_at(_WEIGHT)
_WEIGHT_BYTES = _WEIGHT.itemsize


class Mixer:
    """Owns the weights, and the scratch space of the latest prediction."""

    def __init__(self) -> None:
        self.weights: NDArray[np.void] = np.zeros(WEIGHTS, _WEIGHT)
        self.weights["squares"] = _INITIAL_SQUARES
        for table, values in PRIORS.items():
            self.weights["value"][table.start : table.stop] = np.ravel(values)
            self.weights["squares"][table.start : table.stop] = _PRIOR_SQUARES
        for table, values in MODEL_PRIORS.items():  # Drafters differ, so these move as fast as new weights.
            self.weights["value"][table.start : table.stop] = np.ravel(values)
        self._record = np.zeros(1, _MIXER)
        self._record["weights"] = address_of(self.weights)
        self.address = address_of(self._record)

    @property
    def pairs(self) -> NDArray[np.float32]:
        """A view of the weights as [weight, 2]."""
        return self.weights.view(np.float32).reshape(-1, 2)


@kernel
def _weight(mixer: Record, feature: int) -> Record:
    return _weight_at(mixer.weights + np.int64(feature) * _WEIGHT_BYTES)


@kernel
def _nominate(mixer: Record, token: int) -> None:
    if token == NO_TOKEN or mixer.candidate_count == _MAX_CANDIDATES:
        return
    for index in range(mixer.candidate_count):
        if mixer.candidates[index].token == token:
            return
    mixer.candidates[mixer.candidate_count].token = token
    mixer.candidate_count += 1


@kernel
def _gather_candidates(mixer: Record, request: Record) -> None:
    mixer.candidate_count = 0
    _nominate(mixer, expected_token(request.chain))
    for index in range(SOURCES - 1, -1, -1):
        matches = mixer.matches[index]
        matches.levels = 0
        if request.sources[index].corpus:
            look_up(request.sources[index], request.length, matches)
            _nominate(mixer, matches.cursor_token)
            _nominate(mixer, matches.longest_token)
    for back in range(3):
        for index in range(SOURCES):
            matches = mixer.matches[index]
            if back < matches.levels:
                _nominate(mixer, slot_at(matches.slots[matches.levels - 1 - back]).first)


@kernel
def predict(mixer: Record, request: Record) -> tuple[int, float]:
    """The request's likeliest next token, or NO_TOKEN, and its probability."""
    _gather_candidates(mixer, request)
    for index in range(mixer.candidate_count):
        describe(mixer.candidates[index], request, mixer.matches)
    best_token, best_odds = NO_TOKEN, 0.0
    total_odds = 1.0
    for index in range(mixer.candidate_count):
        candidate = mixer.candidates[index]
        logit = np.float32(0)
        for feature in range(candidate.feature_count):
            logit += _weight(mixer, candidate.features[feature]).value
        odds = math.exp(min(logit, np.float32(30)))
        candidate.probability = odds
        total_odds += odds
        if odds > best_odds:
            best_token, best_odds = candidate.token, odds
    for index in range(mixer.candidate_count):
        mixer.candidates[index].probability /= total_odds
    return best_token, best_odds / total_odds


@kernel
def learn(mixer: Record, token: int) -> None:
    """Takes one gradient step on the latest prediction, given the token that came."""
    for index in range(mixer.candidate_count):
        candidate = mixer.candidates[index]
        gradient = np.float32((candidate.token == token) - candidate.probability)
        if abs(gradient) < _MIN_GRADIENT:
            continue
        for feature in range(candidate.feature_count):
            weight = _weight(mixer, candidate.features[feature])
            if weight.squares < _MAX_SQUARES:
                weight.squares += gradient * gradient
            weight.value += np.float32(_LEARNING_RATE) * gradient / math.sqrt(weight.squares)
