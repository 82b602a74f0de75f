"""The settings that suit a governed n-gram drafter."""

from draftlane.speculation.methods import Method, Speculation

# A fixed depth must verify whatever the lookup finds, so it wants long matches and short drafts. The
# governor verifies only what is likely to pay, so it can look at weak matches and follow strong ones far.
NGRAM_DEFAULTS = Speculation(
    method=Method.NGRAM,
    drafter=None,
    max_depth=32,
    start_depth=4,
    options={"prompt_lookup_min": 2, "prompt_lookup_max": 8},
)
