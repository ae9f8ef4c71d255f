"""Internal: column types, and how a table becomes vectors."""

__all__: list[str] = []
