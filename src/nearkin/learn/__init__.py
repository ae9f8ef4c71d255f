"""Internal: the mathematics of each method, on arrays."""

__all__: list[str] = []
