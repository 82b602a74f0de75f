"""The weights that a new drafter starts with, in log-odds. A candidate's add up.

`dev/benchmarks/draft_priors.py` fitted them; docs/benchmarks.md says to what. None belongs to a token, so
they suit any tokenizer. They go on learning while the drafter serves.
"""

from draftlane.speculation.ngram import features

# fmt: off
PRIORS: dict[features.Table, list[list[float]]] = {
    # Which sources name the token, as bits: 1 is the own text, 2 the memory, 4 the prediction.
    features.BY_BACKERS: [
        [-0.8, -0.1, -0.2,  0.0,  0.9,  0.3,  0.9,  0.6],
    ],
    # The token's share of the smoothed counts, in twelve steps of its square root.
    features.BY_CHANCE: [
        [-0.4, -0.6, -0.5, -0.4, -0.2, -0.1,  0.0,  0.1,  0.2,  0.5,  0.8,  0.9],  # own text
        [-0.9, -0.8, -0.8, -0.7, -0.6, -0.4, -0.2,  0.1,  0.3,  0.7,  1.3,  2.6],  # memory
        [-0.3, -0.1, -0.1, -0.2, -0.1,  0.2,  0.1,  0.3,  0.3,  0.3,  0.5,  0.6],  # prediction
    ],
    # The longest context that the token has followed was seen once. Or it was seen more often, and
    # the token came the last 0, 1, 2, or 3 or more times.
    features.BY_STREAK: [
        [ 0.4, -0.3, -0.4,  0.4,  0.4],  # own text, context of 1
        [ 0.3, -0.1, -0.3,  0.3,  0.1],  # own text, context of 2
        [ 0.1, -0.4, -0.6, -0.2,  0.0],  # own text, longer
        [ 0.5, -0.1, -0.2,  0.0,  0.0],  # memory, context of 1
        [ 0.5,  0.2, -0.1,  0.2,  0.2],  # memory, context of 2
        [ 0.2,  0.5, -0.2,  0.1,  0.3],  # memory, longer
        [ 0.8, -0.1,  0.1,  0.6,  0.5],  # prediction, context of 1
        [ 0.6, -0.2, -0.3,  0.3,  0.2],  # prediction, context of 2
        [ 0.3, -0.5, -0.6,  0.1, -0.3],  # prediction, longer
    ],
    # The token followed the longest match, of length 0, 1, 2, 3, 4, 6, 8, 12, 16, 24 or 32.
    features.BY_LONGEST_MATCH: [
        [ 0.0, -0.3,  0.1,  0.7,  0.8,  0.4,  0.7,  0.4,  0.3,  0.3,  0.2],  # prompt
        [ 0.0, -0.3, -0.2,  0.0,  0.0,  0.2,  0.1,  0.1, -0.1, -0.3, -0.4],  # memory
        [ 0.0, -1.3, -0.6, -0.3,  0.3,  0.5,  0.4,  0.7,  0.7,  0.7,  0.4],  # prediction
        [ 0.0, -0.5, -0.6, -0.5, -0.4, -0.8, -1.0, -0.9, -1.0, -1.1, -0.6],  # own answer
    ],
    # The cursor expects the token, after a run of those same lengths.
    features.BY_CURSOR_RUN: [
        [-0.9,  0.1,  0.6,  1.2,  0.5,  1.1,  0.7,  1.0,  0.8,  1.3,  1.7],  # own text, alone
        [ 0.9,  0.3,  0.2,  0.1, -0.1, -0.2, -0.1,  0.0,  0.0,  0.0,  0.5],  # own text, with the match
        [-0.4,  0.6,  1.0,  0.7,  0.3, -0.2, -0.2, -0.1,  0.3,  0.0,  0.8],  # memory, alone
        [ 1.0,  0.6,  0.3,  0.0, -0.3, -0.4, -0.3, -0.4,  0.0,  0.2, -0.2],  # memory, with the match
        [-1.3, -0.5,  0.3,  0.4,  1.0,  0.4,  0.9,  0.9,  1.5,  0.9,  2.4],  # prediction, alone
        [ 0.8,  0.4,  0.1,  0.2,  0.0,  0.2,  0.5,  0.7,  0.8,  0.8,  1.1],  # prediction, with the match
    ],
    # The cursor's credit, in the same steps.
    features.BY_CURSOR_CREDIT: [
        [-0.4, -0.3, -0.1,  0.0,  0.2,  0.3,  0.4,  0.8,  1.0,  1.2,  1.5],  # own text
        [-0.5, -0.6, -0.4, -0.1,  0.3,  0.4,  0.6,  0.6,  0.5,  0.4,  0.7],  # memory
        [-0.4, -0.3, -0.1, -0.1,  0.3,  0.5,  0.8,  1.0,  1.1,  1.2,  2.2],  # prediction
    ],
    # The request's text has the token 0, 1, 2, 4, or 10 or more times.
    features.BY_OWN_COUNT: [
        [-0.2,  0.2,  0.2,  0.2,  0.0],  # never after the previous token
        [ 0.1,  0.0,  0.2,  0.1,  0.0],  # after it too
    ],
    # The answer last used it 0, 4, 12, 24, 48, 96, 192, or 512 or more tokens ago.
    features.BY_OWN_AGE: [
        [ 0.3,  0.3,  0.2,  0.2,  0.0, -0.3, -0.3, -0.5],  # never after the previous token
        [ 0.4,  0.5,  0.4,  0.4,  0.2,  0.0, -0.1, -0.4],  # after it too
    ],
}

# For a model drafter's token. These are not fitted. They give a token that no lookup has seen a chance of
# about two in three, or the chance that the model itself gives it.
MODEL_PRIORS: dict[features.Table, list[list[float]]] = {
    features.MODEL_BY_BACKERS: [
        [ 2.3,  2.0,  2.0,  2.0,  2.0,  2.0,  2.0,  2.0],
    ],
    features.MODEL_BY_CONFIDENCE: [
        [ 0.7, -2.5, -2.0, -1.5, -1.0, -0.5,  0.0,  0.5,  1.0,  1.5,  2.0,  2.5],
    ],
}
# fmt: on
