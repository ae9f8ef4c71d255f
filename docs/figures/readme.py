"""Draw docs/images/readme.png."""

from pathlib import Path

import matplotlib.pyplot as plt

import nearkin
from nearkin import plots

penguins = nearkin.load_penguins().dropna(subset="bill_length_mm")
X, y = penguins[["bill_length_mm", "flipper_length_mm"]], penguins["species"]
model = nearkin.TableClassifier(11).fit(X, y)
query = {"bill_length_mm": [44.3], "flipper_length_mm": [193.0]}

figure, (left, right) = plt.subplots(1, 2, figsize=(10.5, 3.7), width_ratios=[3, 2], layout="constrained")
plots.decision_surface(model, X, y, ax=left)
left.scatter(*query.values(), marker="*", s=260, color="white", edgecolor="black", zorder=5)
left.set_title("Predicted species, and a query (the star)")
plots.neighbors(model.explain(query), target="species", classes=model.classes_, ax=right)
figure.savefig(Path(__file__).parents[1] / "images" / "readme.png", dpi=90)
