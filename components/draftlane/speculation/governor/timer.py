"""Which steps have a time that says something about depth."""


class StepTimer:
    """Times steps from one output to the next, which is also right when steps overlap.

    That interval holds the step's verification and some drafting: its own, or, where the device runs
    ahead, that of the step before. So with a model drafter both steps must be alike.
    """

    def __init__(self, settling_steps: int) -> None:
        """A step is timed only if the `settling_steps` before it were decode steps of the same depth."""
        self._settling_steps = settling_steps
        self._last_output: float | None = None
        self._depth: int | None = None
        self._alike = 0

    def lap(self, now: float, depth: int, *, decode_only: bool) -> float | None:
        previous, self._last_output = self._last_output, now
        self._alike = self._alike + 1 if depth == self._depth else 0
        self._depth = depth if decode_only else None
        if previous is None or not decode_only or self._alike < self._settling_steps or now <= previous:
            return None
        return now - previous
