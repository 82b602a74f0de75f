"""Anyone on a machine can read a process's arguments. So a key given as a flag moves to the environment."""

from collections.abc import Mapping

from draftlane.errors import UsageError
from draftlane.planning.flags import Flags

API_KEY = "DRAFTLANE_API_KEY"
"""As in vLLM, its flag takes several. Each gets a line."""
KEYS = {"api-key": API_KEY, "admin-key": "DRAFTLANE_ADMIN_KEY", "metrics-key": "DRAFTLANE_METRICS_KEY"}
HUB_TOKEN = {"hf-token": "HF_TOKEN"}


def split_secrets(flags: Flags, variables: Mapping[str, str]) -> tuple[Flags, dict[str, str]]:
    """The flags that may stay, and the values of the variables that stand for the rest."""
    kept, moved = [], {}
    for flag in flags:
        variable = variables.get(flag.name)
        if variable == API_KEY and not any(flag.values):  # The server would be open.
            raise UsageError(f"{flag.spelling} needs a value")
        if variable is None or not flag.values:
            kept.append(flag)
        elif variable == API_KEY and not flag.is_joined:
            moved[variable] = "\n".join(flag.values)
        else:
            moved[variable] = flag.text
    return Flags(tuple(kept)), moved
