"""Draw the pictures of maps.md: python docs/figures/maps.py"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from nearkin import KrigingRegressor, ShepardRegressor, plots

IMAGES = Path(__file__).resolve().parents[1] / "images"

random = np.random.default_rng(0)
sites = random.uniform(0, 10, (80, 2))
values = np.sin(sites[:, 0] / 2) * np.cos(sites[:, 1] / 3) + random.normal(0, 0.05, 80)
east, north = np.meshgrid(*[np.linspace(-1, 11, 240)] * 2)
models = {
    "power=2": ShepardRegressor(),
    "power=8": ShepardRegressor(8),
    "radius=1.5, min_neighbors=2": ShepardRegressor(radius=1.5, min_neighbors=2),
}
figure, axes = plt.subplots(1, 3, figsize=(9, 3.1), layout="constrained", sharey=True)
for ax, (title, model) in zip(axes, models.items(), strict=True):
    surface = model.fit(sites, values).predict(np.column_stack([east.ravel(), north.ravel()]))
    filled = ax.contourf(east, north, surface.reshape(east.shape), np.linspace(-1.2, 1.2, 13))
    ax.plot(*sites.T, ".", color="black", markersize=3)
    ax.set_title(title, fontsize=10)
    ax.set(xlabel="east (km)", aspect="equal")
axes[0].set_ylabel("north (km)")
figure.colorbar(filled, ax=axes, label="value", shrink=0.85)
figure.savefig(IMAGES / "shepard.png", dpi=100)

table, depth = pd.DataFrame(sites, columns=["east (km)", "north (km)"]), pd.Series(values, name="depth")
model = KrigingRegressor().fit(table, depth)
figure, axes = plt.subplots(1, 3, figsize=(12.5, 3.4), layout="constrained")
plots.interpolated_map(model, table, depth, ax=axes[0])
plots.error_map(model, table, ax=axes[1])
plots.variogram(model, ax=axes[2])
figure.savefig(IMAGES / "kriging.png", dpi=80)
