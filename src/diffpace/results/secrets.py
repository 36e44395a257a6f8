"""Keeping tokens and passwords out of what is stored, since results are passed around."""

import os
import re
from typing import Any, TypeVar

import msgspec

Document = TypeVar("Document", bound=msgspec.Struct)

HIDDEN = "<hidden>"
_NAME = r"(?:[a-z0-9]{1,40}[_-]){0,8}(?:token|secret|password|passwd|signature|(?:api|access|secret)[_-]?key)"
_SHORTEST = 8
"""A variable with a shorter value is a setting, and hiding it would damage ordinary text."""
_IN_TEXT = (
    re.compile(r"(\b)hf_[A-Za-z0-9]{30,}"),
    re.compile(r"(://)[^/\s]{1,500}(?=@)"),
    re.compile(rf"(\b{_NAME}=)[^\s&]+", re.IGNORECASE),
)


def scrubbed(document: Document) -> Document:
    """Without Hub tokens, logins in addresses, values under a secret's name, and the environment's own secrets."""
    known = [value for name, value in os.environ.items() if _names_a_secret(name) and len(value) >= _SHORTEST]

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: HIDDEN if _names_a_secret(key) else clean(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [clean(each) for each in value]
        if isinstance(value, str):
            for secret in known:
                value = value.replace(secret, HIDDEN)
            for pattern in _IN_TEXT:
                value = pattern.sub(rf"\1{HIDDEN}", value)
        return value

    return msgspec.convert(clean(msgspec.to_builtins(document)), type(document))


def _names_a_secret(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(_NAME, name, re.IGNORECASE) is not None
