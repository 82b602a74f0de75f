"""What the model would write."""


class Answer:
    """A request's recorded answer, if it has one. Then its prompt over and over, less the stop tokens."""

    def __init__(self, prompt, recorded=(), stop_tokens=(), position=0):
        self._recorded = recorded
        self._refrain = [token for token in prompt if token not in stop_tokens] or [0]
        self._position = position

    def step(self, draft):
        """The draft as far as it is right, and one token more."""
        tokens = [self._next()]
        for drafted in draft:
            if drafted != tokens[-1]:
                break
            tokens.append(self._next())
        return tokens

    def _next(self):
        position, self._position = self._position, self._position + 1
        if position < len(self._recorded):
            return self._recorded[position]
        return self._refrain[(position - len(self._recorded)) % len(self._refrain)]
