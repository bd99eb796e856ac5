"""Keeping the secrets in an address out of everything that is stored or shown.

An address may carry a secret as `user:password@`, in its query, or in its fragment. Settings,
records and messages hold the address without those, and only a download asks for the whole.
"""

import re
from typing import Any

# `Path` turns the two slashes into one.
_SCHEME = r"(?:[a-z][a-z0-9+]*://|https?:/)"
# A password may hold a slash, so after a colon that starts no port it runs to the last @.
_LOGIN = r"[^/?#]*@|[^/:?#\[]*:(?!\d+(?:[/?#]|$)).*@"
_ADDRESS = re.compile(
    rf"(?P<scheme>{_SCHEME})(?P<login>{_LOGIN})?(?P<place>[^?#]*)(?P<query>\?[^#]*)?(?P<rest>.*)",
    re.IGNORECASE | re.DOTALL,
)
# Up to the next space, less the punctuation of the sentence around it.
_IN_TEXT = re.compile(rf"{_SCHEME}\S*[^\s'\").,:;]", re.IGNORECASE)
_HASH = re.compile(r"[#&](sha256=[0-9a-f]*)", re.IGNORECASE)

# From the public form of each address that this process was given to the whole of it.
# A build hands these to its notebooks through a pipe.
given: dict[str, str] = {}


def _without_secrets(reference: str) -> str:
    match = _ADDRESS.fullmatch(reference.strip())
    if not match:
        return reference
    pin = _HASH.search(match["rest"])
    return match["scheme"] + match["place"] + (f"#{pin[1]}" if pin else "")


def public(reference: str) -> str:
    """An address with only its place and `#sha256=`, whose whole is remembered for `request_for`.

    Any other reference is returned as it is.
    """
    shown = _without_secrets(reference)
    if shown != reference:
        given[shown] = reference.strip()
    return shown


def request_for(reference: str) -> tuple[str, str]:
    """The address to request, with its query, and the `user:password` that came with it."""
    match = _ADDRESS.fullmatch(given.get(reference, reference))
    if not match:
        return reference, ""
    address = match["scheme"] + match["place"] + (match["query"] or "")
    return address, (match["login"] or "").removesuffix("@")


def hidden(text: str) -> str:
    """Running text, with the secrets taken out of each address in it."""
    return _IN_TEXT.sub(lambda match: _without_secrets(match[0]), text)


def hidden_in(value: Any) -> Any:
    """JSON data, with the secrets taken out of each key and value that is an address."""
    if isinstance(value, dict):
        return {hidden_in(key): hidden_in(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hidden_in(item) for item in value]
    return _without_secrets(value) if isinstance(value, str) else value
