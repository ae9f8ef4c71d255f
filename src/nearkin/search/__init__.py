"""Internal: metrics, indexes and the stored instances."""

__all__: list[str] = []
