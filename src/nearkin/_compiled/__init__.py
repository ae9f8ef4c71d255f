"""Hot loops: arrays in, arrays out. The only package that imports Numba."""

__all__: list[str] = []
