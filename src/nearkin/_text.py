"""Users' text, as it may be shown on a terminal, a plot or a page."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With control characters other than tabs and newlines spelled out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
