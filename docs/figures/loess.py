"""Draw docs/images/loess.png and docs/images/smoothing.png."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from nearkin import LoessClassifier, LoessRegressor

IMAGES = Path(__file__).parents[1] / "images"
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#999999"

random = np.random.default_rng(0)
x = np.sort(random.uniform(0, 10, 150))
y = np.sin(x) + 0.3 * random.normal(size=len(x))
X, grid = x[:, None], np.linspace(0, 10, 300)[:, None]
plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})


def one_local_fit():
    model, query = LoessRegressor(span=0.35).fit(X, y), 4.2
    rows = model.explain([[query]]).to_frame()
    near = rows["id"].to_numpy()
    bandwidth = np.sort(np.abs(x - query))[int(0.35 * len(x)) - 1]
    kernel = (1 - (rows["distance"].to_numpy() / bandwidth) ** 3) ** 3
    window = np.linspace(query - bandwidth, query + bandwidth)
    parabola = np.polyval(np.polyfit(x[near], y[near], 2, w=np.sqrt(kernel)), window)

    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7, 4.6), height_ratios=[3, 1], layout="constrained")
    top.scatter(x, y, 6, GREY)
    top.scatter(
        x[near], y[near], 6 + 40 * kernel, ORANGE, alpha=0.6, linewidths=0, label="neighbours, by kernel weight"
    )
    top.plot(grid, model.predict(grid), color=BLUE, label="LOESS")
    top.plot(window, parabola, "--", color=ORANGE, label="the query's parabola")
    top.plot(query, model.predict([[query]]), "kD", label="prediction")
    top.set(ylabel="y", ylim=(-1.8, 2.6))
    top.legend(ncols=2, loc="upper center")
    bottom.vlines(x[near], 0, rows["weight"], color=ORANGE)
    bottom.axhline(0, color=GREY, linewidth=0.8)
    bottom.set(xlabel="x", ylabel="influence")
    figure.savefig(IMAGES / "loess.png", dpi=90)


def three_tasks():
    figure, (bands, robust, classes) = plt.subplots(1, 3, figsize=(10.5, 3.2), layout="constrained")
    model = LoessRegressor(span="auto").fit(X, y)
    for kind, alpha in (("prediction", 0.12), ("confidence", 0.35)):
        band = model.predict_interval(grid, 0.95, kind)
        bands.fill_between(grid[:, 0], *band.T, color=BLUE, alpha=alpha, linewidth=0, label=kind)
    bands.scatter(x, y, 5, GREY)
    bands.plot(grid, model.predict(grid), color=BLUE)
    bands.set(title="95% bands", xlabel="x", ylabel="y", ylim=(-2, 2.6))

    spoiled = y + 6 * (np.arange(len(y)) % 12 == 5)
    robust.scatter(x, spoiled, 5, GREY)
    for passes, colour, label in ((0, ORANGE, "plain"), (3, BLUE, "3 robust passes")):
        fitted = LoessRegressor(0.35, robust_iterations=passes).fit(X, spoiled).predict(grid)
        robust.plot(grid, fitted, color=colour, label=label)
    robust.set(title="Outliers", xlabel="x", ylabel="y", ylim=(-2, 9))

    t = random.uniform(0, 10, 600)
    happened = random.random(600) < 0.5 + 0.45 * np.sin(t)
    classes.plot(t, happened, "|", color=GREY, alpha=0.4)
    classes.plot(grid, 0.5 + 0.45 * np.sin(grid), "--", color=ORANGE, label="true")
    fitted = LoessClassifier(0.25).fit(t[:, None], happened).predict_proba(grid)[:, 1]
    classes.plot(grid, fitted, color=BLUE, label="local logistic")
    classes.set(title="A yes-or-no outcome", xlabel="x", ylabel="probability", ylim=(-0.05, 1.25))
    for axes in (bands, robust, classes):
        axes.legend(ncols=2, loc="upper center")
    figure.savefig(IMAGES / "smoothing.png", dpi=85)


one_local_fit()
three_tasks()
