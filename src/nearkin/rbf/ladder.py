"""Minimise a costly, roughly U-shaped error over one scale parameter."""

import math
from collections.abc import Callable

_GAIN = 0.999  # A smaller gain than this does not count, so that a plateau ends the walk.


def climb_down(error: Callable[[float], float], start: float, low: float, high: float, patience: int = 1) -> float:
    """The best exponent found in [low, high].

    Walks in whole steps each way until ``patience`` steps in a row bring no gain, then tries two finer steps.
    """
    best = min(max(start, low), high)
    errors = {best: error(best)}
    for direction in (1, -1):
        while True:
            ahead = [best + direction * step for step in range(1, patience + 1)]
            if not (untried := [each for each in ahead if low <= each <= high and each not in errors]):
                break
            errors[untried[0]] = error(untried[0])
            if errors[untried[0]] < _GAIN * errors[best] or math.isinf(errors[best]):
                best = untried[0]
    for step in (0.5, 0.25):
        sides = [side for side in (best - 2 * step, best + 2 * step) if side in errors]
        if sides:
            trial = (best + min(sides, key=errors.__getitem__)) / 2
            errors[trial] = error(trial)
            best = trial if errors[trial] < errors[best] else best
    return best
