"""Draw the pictures of least-squares.md and rbf.md: python docs/figures/rbf.py"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from nearkin import LeastSquaresRegressor, RBFInterpolant, RBFNetworkRegressor

IMAGES = Path(__file__).resolve().parents[1] / "images"
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})
random = np.random.default_rng(0)


def least_squares():
    year, grid = np.sort(random.uniform(1990, 2025, 40)), np.linspace(1988, 2027, 200)
    t = (year - 2005) / 10
    level = 10 + 2 * t + 0.8 * t**2 - t**3 + random.normal(0, 0.6, 40)
    model = LeastSquaresRegressor(3).fit(year[:, None], level)
    figure, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for kind, alpha in (("prediction", 0.12), ("confidence", 0.3)):
        band = model.predict_interval(grid[:, None], 0.95, kind)
        ax.fill_between(grid, *band.T, color=BLUE, alpha=alpha, linewidth=0, label=f"95% {kind} interval")
    ax.plot(grid, model.predict(grid[:, None]), color=BLUE, label="cubic in the raw year")
    ax.plot(year, level, ".", color="black")
    ax.set(xlabel="year", ylabel="level")
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(IMAGES / "least-squares.png", dpi=100)


def network():
    x, grid = np.sort(random.uniform(0, 10, 120)), np.linspace(0, 10, 300)
    y = np.sin(1.5 * x) * np.exp(-x / 8) + random.normal(0, 0.08, 120)
    model = RBFNetworkRegressor(12, centers="grid", width=0.6, random_state=0).fit(x[:, None], y)
    figure, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
    units = ax.plot(grid, model.transform(grid[:, None]) * model.coef_, color=ORANGE, linewidth=0.8)
    units[0].set_label("each unit times its weight")
    ax.plot(x, y, ".", color=GREY, markersize=4)
    ax.plot(grid, model.predict(grid[:, None]), color=BLUE, linewidth=2, label="their sum plus the intercept")
    ax.set(xlabel="x", ylabel="y")
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig(IMAGES / "rbf-network.png", dpi=100)


def interpolant():
    x, grid = np.sort(random.uniform(0, 10, 30)), np.linspace(0, 10, 600)
    y = np.sin(x) + random.normal(0, 0.2, 30)
    figure, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for smoothing, color in ((0, ORANGE), ("auto", BLUE)):
        curve = RBFInterpolant(smoothing=smoothing).fit(x[:, None], y).predict(grid[:, None])
        ax.plot(grid, curve, color=color, label=f"smoothing={smoothing!r}")
    ax.plot(x, y, ".", color="black")
    ax.set(xlabel="x", ylabel="y")
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig(IMAGES / "rbf-interpolant.png", dpi=100)


if __name__ == "__main__":
    least_squares()
    network()
    interpolant()
