"""Internal: the scikit-learn contract. Import the estimators from nearkin."""

__all__: list[str] = []

from nearkin.storage import old_names

# The first name in any model's pickle lies in this package, so the others are in place before they are looked up.
old_names.forward()
