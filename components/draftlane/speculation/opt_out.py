"""Whether a request wants drafts. The frontend asks in order to route, and the worker in order to obey."""


def wants_drafts(enabled: bool | None, seed: int | None, temperature: float) -> bool:
    """Drafts keep the sampling distribution but change what a seed produces, so seeded sampling opts out."""
    if enabled is not None:
        return enabled
    return seed in (None, -1) or temperature == 0  # To vLLM, -1 is no seed.
