"""Make users' text safe to show on a terminal, a plot or a page."""

import re

# These characters move the cursor, change colours or reverse the direction of writing. Tabs and newlines are harmless.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    r"""The text with each control character written as an escape, such as ``\x1b``."""
    return _CONTROL_CHARACTERS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
