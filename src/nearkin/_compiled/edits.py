"""Whether two texts are a slip or two of the keyboard apart."""

from nearkin._arrays import IntArray
from nearkin._compiled.jit import compiled, subroutine


@subroutine()
def _within_one(text: IntArray, a: int, a_end: int, b: int, b_end: int) -> bool:
    while a < a_end and b < b_end and text[a] == text[b]:
        a, b = a + 1, b + 1
    while a < a_end and b < b_end and text[a_end - 1] == text[b_end - 1]:
        a_end, b_end = a_end - 1, b_end - 1
    if a_end - a == 2 and b_end - b == 2:
        return text[a] == text[b + 1] and text[a + 1] == text[b]
    return a_end - a <= 1 and b_end - b <= 1


@compiled()
def count_edits(text: IntArray, starts: IntArray, these: IntArray, those: IntArray, edits: IntArray) -> None:
    """For pairs of unequal texts, laid end to end: 1, 2, or 3 for more.

    An edit adds, drops or changes a character, or swaps two that are side by side.
    """
    for pair in range(len(edits)):
        a, a_end, b, b_end = starts[these[pair]], starts[these[pair] + 1], starts[those[pair]], starts[those[pair] + 1]
        while a < a_end and b < b_end and text[a] == text[b]:
            a, b = a + 1, b + 1
        edits[pair] = 1 if _within_one(text, a, a_end, b, b_end) else 3
        for skip_a, skip_b in ((1, 0), (0, 1), (1, 1), (2, 2)):
            fits = edits[pair] == 3 and a + skip_a <= a_end and b + skip_b <= b_end
            is_edit = fits and (skip_a < 2 or (text[a] == text[b + 1] and text[a + 1] == text[b]))
            if is_edit and _within_one(text, a + skip_a, a_end, b + skip_b, b_end):
                edits[pair] = 2
