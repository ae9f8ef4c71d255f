"""Internal: the scikit-learn contract. Import the estimators from nearkin."""

__all__: list[str] = []
