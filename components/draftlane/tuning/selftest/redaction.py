"""Keeps secrets out of a report that will be pasted in public. Pure."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from draftlane.planning.flags import Flag, Flags

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile("KEY|TOKEN$|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\")]*")
_KNOWN_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}|\bsk-[\w-]{16,}")
_NUMBER = re.compile(r"-?[\d.]{1,12}[kKmMgG]?|auto")
_HARMLESS = re.compile(
    r".*(dtype|backend|parser|quantization|-format|-cls)|speculat(e|ive-config)|hardware|engine"
)
"""The flags whose words say much about a launch, and cannot be a key."""
_SHORTEST_SECRET = 4
_SHORTEST_UNKNOWN = 12
"""A shorter value of an unknown flag is likelier a word that a reason also holds."""


class Redactor:
    def __init__(self, flags: Flags, env: Mapping[str, str], secrets: Sequence[str] = ()) -> None:
        self._flags = flags
        values = [*secrets, *(value for name, value in env.items() if _SECRET_NAME.search(name))]
        for flag in self._flags:
            values += _secrets_in(flag)
        keys = {key for value in values for key in (value, *value.splitlines())}
        self._secrets = sorted((key for key in keys if len(key) >= _SHORTEST_SECRET), key=len, reverse=True)
        self._home = env.get("HOME", "").rstrip("/")

    def flags(self) -> list[str]:
        """A value is shown only if it is known to be harmless."""
        words = []
        for flag in self._flags:
            words.append(flag.tokens[0].partition("=")[0])
            if isinstance(flag.value, str):
                words.append(self.text(flag.value) if _is_harmless(flag) else HIDDEN)
        return words

    def text(self, text: str) -> str:
        text = _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(f"{HIDDEN}@", text))
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        if self._home:
            text = text.replace(f"{self._home}/", "~/")
        return _KNOWN_TOKEN.sub(HIDDEN, text)

    def everywhere(self, value: Any) -> Any:
        """In each string of a value that is to become JSON."""
        if isinstance(value, Mapping):
            return {key: self.everywhere(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.everywhere(each) for each in value]
        return self.text(value) if isinstance(value, str) else value


def _secrets_in(flag: Flag) -> list[str]:
    if isinstance(flag.value, bool) or _is_harmless(flag):
        return []
    if _SECRET_NAME.search(_full_name(flag)):
        return [flag.value]
    within_json = re.findall(r':\s*"([^"]+)"', flag.value)
    return [value for value in (flag.value, *within_json) if len(value) >= _SHORTEST_UNKNOWN]


def _is_harmless(flag: Flag) -> bool:
    if _SECRET_NAME.search(_full_name(flag)):
        return False
    return bool(_HARMLESS.fullmatch(_full_name(flag)) or _NUMBER.fullmatch(str(flag.value)))


def _full_name(flag: Flag) -> str:
    return ".".join([flag.name, *flag.keys])
