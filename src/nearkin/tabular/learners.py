"""The two learners of a table model's first guess. Each takes a ``Fold``, and gives plain arrays.

Boosted trees, which LightGBM grows, find the thresholds and interactions that a smooth model blurs. An RBF network
follows the smooth and slanted trends that trees cut into steps. Its metric is that of a recursive feature machine
(arXiv 2508.10053): fit a network, stretch the space along the directions in which it changes most, and fit again.
"""

import warnings
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from scipy import linalg, optimize

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.tabular.first_guess import MULTIQUADRIC_FLOOR, FoldModel, Link, Network, Trees

if TYPE_CHECKING:
    import lightgbm

# Greedy splits find sharp steps and random ones follow smooth trends, so a mix of the two styles does both.
GREEDY = {
    "num_leaves": 14,
    "learning_rate": 0.08,
    "feature_fraction": 0.6,
    "feature_fraction_bynode": 0.5,
    "bagging_fraction": 0.8,
    "lambda_l2": 5,
}
RANDOM = {"num_leaves": 24, "learning_rate": 0.1, "feature_fraction": 0.8, "extra_trees": True, "lambda_l2": 3}
_PILOT = {"num_leaves": 14, "learning_rate": 0.25, "lambda_l2": 5, "max_bin": 15}
_SHARED = {
    # Our own threads run the folds, which gives the same trees on any number of cores and is safe to fork.
    "num_threads": 1,
    "verbosity": -1,
    "force_col_wise": True,
    "use_missing": False,
    "feature_pre_filter": False,
    "boost_from_average": False,
    "bin_construct_sample_cnt": 20_000,
    "min_data_in_bin": 1,
    "min_data_in_leaf": 4,
    "bagging_freq": 1,
    "max_depth": 9,
}
_MOST_ROUNDS = 600
_MOST_TREES = 2400
_MOST_ROWS_TIMES_TREES = 12_000_000  # This keeps a large table's trees few enough to score all its rows.
_PILOT_ROUNDS = 30
# Trees stop growing once this many rounds have not lowered the held-out loss by the least gain.
_PATIENCE = 24
_LEAST_GAIN = 3e-5
_LEAST_SPLIT_GAIN = 1e-3
_ROWS_OF_PLAIN_STYLE = 6400  # Beyond this many rows, a style's number of leaves and learning rate are scaled up.

# These bound the size of the network.
_MOST_INPUTS = 96
_MOST_AXES = 48
_MOST_CENTRES = 600
_MOST_ROWS = 30_000
# The networks that only serve to learn the metric are smaller.
_METRIC_ROUNDS = 2
_METRIC_CENTRES = 300
_METRIC_ROWS = 5000
_GRADIENT_ROWS = 1500
_NEIGHBOR_POOL = 4000  # A centre's row finds its neighbours among this many rows.
_RIDGES = (0.002, 0.01, 0.04, 0.15, 0.5, 1.5, 5.0, 15.0, 50.0)
_FIRST_RIDGE_STEP = 4  # The search for the best ridge starts at this position among them.
_LIKELIHOOD_STEPS = 15
# For numeric targets, the linear term's inputs are scaled up by this factor. The ridge then penalises their slopes
# less, so a linear trend is fitted by that term and not by the radial units.
_LINEAR_SIZE = 3.0


class Examples(NamedTuple):
    """Rows to learn from, in random order. A learner's scores are added to the rows' ``offsets``."""

    inputs: AnyArray
    outcomes: FloatArray
    weights: FloatArray
    offsets: FloatArray

    def take(self, rows: slice | IntArray) -> Self:
        return type(self)(*(each[rows] for each in self))

    def of_inputs(self, chosen: IntArray) -> Self:
        return self._replace(inputs=np.ascontiguousarray(self.inputs[:, chosen]))


class Fold(NamedTuple):
    """A learner's task: fit the ``training`` rows, and judge how far to go by the ``held_out`` ones.

    ``signs`` is 1 for each input with which the score must not fall, -1 where it must not rise, and otherwise 0.
    """

    training: Examples
    held_out: Examples
    link: Link
    signs: IntArray
    seed: int

    def of_inputs(self, chosen: IntArray) -> Self:
        training, held_out = self.training.of_inputs(chosen), self.held_out.of_inputs(chosen)
        return self._replace(training=training, held_out=held_out, signs=self.signs[chosen])


# Boosted trees.


def has_lightgbm() -> bool:
    """Whether LightGBM can be loaded. If not, a warning says why."""
    try:
        import lightgbm  # noqa: F401
    except OSError as error:
        warnings.warn(
            f"LightGBM cannot start ({error}), so this model is fitted without trees and may be less accurate. "
            "It needs OpenMP: 'apt install libgomp1' or 'brew install libomp'.",
            stacklevel=2,
        )
        return False
    return True


def fit_trees(fold: Fold, style: dict[str, Any]) -> tuple[FoldModel, FloatArray]:
    """Trees that grow until they stop improving on the held-out rows, and what each input gained them."""
    rows, outputs = fold.training.outcomes.shape
    rounds = min(_MOST_ROUNDS, _MOST_TREES // outputs, _MOST_ROWS_TIMES_TREES // (rows * outputs))
    boosters = _boost(fold, style, rounds)
    trees = Trees.sum_of([read_trees(booster, first_output) for first_output, booster in enumerate(boosters)])
    return FoldModel(np.zeros(outputs), (trees,)), _gains(boosters)


def pilot_gains(fold: Fold) -> FloatArray:
    """What each input gains in a short run, which is enough to tell the useful inputs of a wide table."""
    return _gains(_boost(fold, _PILOT, _PILOT_ROUNDS))


def read_trees(booster: "lightgbm.Booster", first_output: int = 0) -> Trees:
    """A booster's trees as arrays, so that a saved model holds no pickle and predicts without LightGBM."""
    nodes: list[tuple[int, float, int, int, float]] = []

    def numbered(item: dict[str, Any]) -> Any:
        """Replace each node of the dump by its number. The parser finishes a node's children before the node."""
        if "leaf_value" in item:
            nodes.append((0, 0.0, len(nodes), len(nodes), item["leaf_value"]))
        elif "split_feature" in item:
            nodes.append((item["split_feature"], item["threshold"], item["left_child"], item["right_child"], 0.0))
        else:
            return item
        return len(nodes) - 1

    dump = booster.dump_model(object_hook=numbered)
    roots = [tree["tree_structure"] for tree in dump["tree_info"]]
    outputs = first_output + np.arange(len(roots)) % dump["num_tree_per_iteration"]
    splits, exact, left, right, values = np.array(nodes).T
    # The inputs are float32, so the largest float32 that is not above a threshold divides them in the same way.
    rounded = exact.astype(np.float32)
    thresholds = np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    return Trees.of(roots, outputs, splits, thresholds, np.column_stack([left, right]), values)


def _boost(fold: Fold, style: dict[str, Any], rounds: int) -> "list[lightgbm.Booster]":
    """One booster for all the classes, or one for each output of a regression."""
    import lightgbm

    settings = _settings(fold, style)
    outputs = fold.training.outcomes.shape[1]

    def dataset(rows: Examples, output: int, reference: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
        if settings["objective"] == "multiclass":
            labels, offsets = rows.outcomes.argmax(axis=1), rows.offsets
        else:
            labels, offsets = rows.outcomes[:, output].copy(), rows.offsets[:, output].copy()
        return lightgbm.Dataset(rows.inputs, labels, reference, rows.weights, init_score=offsets, params=settings)

    patience = _PATIENCE if outputs == 1 else _PATIENCE // 2
    boosters = []
    for output in range(1 if settings["objective"] == "multiclass" else outputs):
        training = dataset(fold.training, output)
        held_out = dataset(fold.held_out, output, training)
        stopping = lightgbm.early_stopping(patience, verbose=False, min_delta=_LEAST_GAIN * _loss_scale(fold))
        booster = lightgbm.train(
            settings, training, rounds, [held_out], callbacks=[stopping], keep_training_booster=True
        )
        boosters.append(booster)
    return boosters


def _settings(fold: Fold, style: dict[str, Any]) -> dict[str, Any]:
    rows, outputs = fold.training.outcomes.shape
    settings = _SHARED | style | {"seed": fold.seed, "min_gain_to_split": _LEAST_SPLIT_GAIN * _loss_scale(fold)}
    if fold.link.name == "identity":
        settings["objective"] = "regression"
    elif fold.link.name == "log":
        # By default LightGBM halves every step of this objective. A bound on the steps is as safe, and faster.
        settings |= {"objective": "poisson", "poisson_max_delta_step": 0.05, "max_delta_step": 2.0}
    elif outputs == 1:
        settings["objective"] = "binary"
    else:
        settings |= {"objective": "multiclass", "num_class": outputs}
    if fold.signs.any():
        settings["monotone_constraints"] = fold.signs.tolist()
    # With few rows, most of the time goes into trying thresholds that the rows cannot tell apart.
    settings.setdefault("max_bin", int(np.clip(rows // 30, 63, 255)))
    # More rows bear larger trees and longer steps. With more outputs there are fewer rounds, so steps are longer too.
    growth = max(1.0, rows / _ROWS_OF_PLAIN_STYLE) ** 0.5
    settings["num_leaves"] = round(style["num_leaves"] * growth)
    settings["learning_rate"] = min(0.25, style["learning_rate"] * growth**0.7 * outputs**0.3)
    return settings


def _loss_scale(fold: Fold) -> float:
    """The size of the losses. Amounts on the log scale are not standardised, and may vary very little."""
    return min(1.0, float(fold.training.outcomes.var())) if fold.link.name == "log" else 1.0


def _gains(boosters: "list[lightgbm.Booster]") -> FloatArray:
    return np.sum([booster.feature_importance("gain") for booster in boosters], axis=0)


# The RBF network.


class _Basis(NamedTuple):
    """The functions that a network sums: a unit for each centre, and then each input times its ``linear_scales``."""

    projection: AnyArray
    centres: AnyArray
    linear_scales: AnyArray

    def values(self, inputs: AnyArray) -> AnyArray:
        # Each unit counts from the mean of all, so that the coefficients sum to zero as multiquadrics require.
        units = _multiquadrics(inputs @ self.projection, self.centres)
        return np.hstack([units.mean(axis=1, keepdims=True) - units, inputs * self.linear_scales])

    def penalty(self) -> FloatArray:
        """The matrix that gives the roughness of a sum of these functions from its coefficients."""
        centres = self.centres.astype(np.float64)
        units = _multiquadrics(centres, centres)
        kernel = units.mean(axis=0) + units.mean(axis=1)[:, None] - units - units.mean()
        return linalg.block_diag(kernel + 1e-5 * np.eye(len(centres)), np.eye(len(self.linear_scales)))

    def split(self, solution: FloatArray) -> tuple[FloatArray, FloatArray]:
        """A solution as the coefficients of the plain multiquadrics, and the slopes of the plain inputs."""
        of_units, of_inputs = np.split(solution, [len(self.centres)])
        return of_units.mean(axis=0) - of_units, of_inputs * self.linear_scales[:, None]


class _RidgeFit(NamedTuple):
    """A ridge regression on a centred ``design``, with the Cholesky ``factor`` of its normal equations.

    ``step`` is the position of its ridge in the list of ridges.
    """

    design: AnyArray
    design_means: AnyArray
    penalty: FloatArray
    factor: FloatArray
    solution: FloatArray
    step: int
    held_out_loss: float


def fit_network(fold: Fold, relevance: FloatArray, *, is_rough: bool = False) -> FoldModel:
    """A network whose metric starts from each input's ``relevance``. A rough one keeps that metric, and is small."""
    scales = (relevance / (relevance.max() or 1.0) + 1e-3) ** 0.25
    spreads = scales * fold.training.inputs[:_METRIC_ROWS].std(axis=0)
    chosen = np.sort(np.argsort(-spreads, kind="stable")[:_MOST_INPUTS])
    fold = fold._replace(training=fold.training.take(slice(_MOST_ROWS))).of_inputs(chosen)
    random = np.random.default_rng(fold.seed)

    # The float32 sums below need centred inputs.
    means = fold.training.inputs.mean(axis=0)
    fold.training.inputs[:] -= means
    fold.held_out.inputs[:] -= means
    small = fold._replace(
        training=fold.training.take(slice(_METRIC_ROWS)), held_out=fold.held_out.take(slice(_METRIC_ROWS))
    )

    metric: FloatArray = np.diag(scales[chosen] ** 2)
    step, rounds = _FIRST_RIDGE_STEP, []
    for _ in range(1 if is_rough else 1 + _METRIC_ROUNDS):
        basis = _basis(small, metric, _METRIC_CENTRES // 4 if is_rough else _METRIC_CENTRES, random)
        fit = _fit_ridge(small, basis, step)
        rounds.append((metric, basis, fit))
        metric, step = _gradient_metric(basis, fit.solution, small.training.inputs[:_GRADIENT_ROWS]), fit.step
    metric, basis, fit = min(rounds, key=lambda each: each[2].held_out_loss)
    if is_rough:
        fold = small
    elif len(fold.training.inputs) > _METRIC_CENTRES:
        basis = _basis(fold, metric, _MOST_CENTRES, random)
        fit = _fit_ridge(fold, basis, fit.step)

    solution, intercepts = _maximum_likelihood(fold.training, fold.link, fit)
    coefficients, slopes = basis.split(solution)
    intercepts = intercepts - fit.design_means @ solution
    slopes[fold.signs[:, None] * slopes < 0] = 0
    centres = basis.centres + means @ basis.projection
    network = Network.of(chosen, basis.projection, centres.T, coefficients.T, slopes.T)
    return FoldModel(intercepts - means @ slopes, (network,))


def fit_slopes(rows: Examples, link: Link) -> FloatArray:
    """The slopes of a generalised linear model with a mild ridge, of shape (inputs, outputs)."""
    design = rows.inputs - np.average(rows.inputs, axis=0, weights=rows.weights).astype(np.float32)
    penalty = np.eye(design.shape[1])
    gram, moments = _normal_equations(design, rows, link)
    factor, solution = _solve(gram + penalty, moments)
    return _maximum_likelihood(rows, link, _RidgeFit(design, np.empty(0), penalty, factor, solution, 0, 0.0))[0]


def _basis(fold: Fold, metric: FloatArray, count: int, random: np.random.Generator) -> _Basis:
    """Units under this metric, scaled so that the rows lie about 1 from their mean.

    The units ignore the monotone inputs, which act only through their slopes.
    """
    inputs, is_free = fold.training.inputs[:_NEIGHBOR_POOL], fold.signs == 0
    strengths, directions = np.linalg.eigh(metric[np.ix_(is_free, is_free)])
    axes = (directions * np.sqrt(np.maximum(strengths, 0)))[:, ::-1][:, :_MOST_AXES]
    # The compiled loop takes four axes at a time, so some are left as zeros.
    padding = -axes.shape[1] % 4
    projection = np.zeros((len(metric), axes.shape[1] + padding), np.float32)
    projection[is_free, : axes.shape[1]] = axes
    projection /= _root_mean_square(inputs @ projection)
    linear_scales = np.sqrt(np.diag(metric)).astype(np.float32)
    linear_scales /= _root_mean_square(inputs * linear_scales)
    if fold.link.name != "logit":
        linear_scales *= _LINEAR_SIZE
    return _Basis(projection, _blended_centres(inputs @ projection, count, random), linear_scales)


def _blended_centres(points: AnyArray, count: int, random: np.random.Generator) -> AnyArray:
    """Centres near randomly drawn rows. None is a row, so a saved network holds no row that was later removed."""
    drawn = points[random.permutation(len(points))[:count]]
    distances = _multiquadrics(drawn, points)
    # Each drawn row moves part of the way to its two nearest rows. Its own copies would not move it, and are skipped.
    distances[distances**2 < MULTIQUADRIC_FLOOR + 1e-5] = np.inf
    centres = drawn.copy()
    for _ in range(2):
        nearest = distances.argmin(axis=1)
        distances[np.arange(len(drawn)), nearest] = np.inf
        centres += random.uniform(0.1, 0.3, (len(drawn), 1)) * (points[nearest] - drawn)
    shifts = np.linalg.norm(centres - drawn, axis=1, keepdims=True)
    centres += 0.5 * shifts * points.std(axis=0) * random.normal(size=drawn.shape)
    return centres


def _fit_ridge(fold: Fold, basis: _Basis, first_step: int) -> _RidgeFit:
    """Least squares on what the offsets leave of the outcomes.

    The ridge moves from ``first_step`` along the list of ridges, for as long as that helps the held-out rows.
    """
    training, held_out = fold.training, fold.held_out
    design = basis.values(training.inputs)
    design_means = (training.weights / training.weights.sum()).astype(np.float32) @ design
    design -= design_means
    gram, moments = _normal_equations(design, training, fold.link)

    held_out_design = basis.values(held_out.inputs) - design_means
    wanted = _residuals(held_out, fold.link) - _mean_residuals(training, fold.link)
    roughness = basis.penalty()

    def fit(step: int) -> _RidgeFit:
        penalty = _RIDGES[step] * roughness
        factor, solution = _solve(gram + penalty, moments)
        errors = held_out_design @ solution.astype(np.float32) - wanted
        loss = float(held_out.weights @ (errors**2).sum(axis=1))
        return _RidgeFit(design, design_means, penalty, factor, solution, step, loss)

    best = fit(first_step)
    for direction in (1, -1):
        while 0 <= best.step + direction < len(_RIDGES):
            neighbor = fit(best.step + direction)
            if neighbor.held_out_loss >= best.held_out_loss:
                break
            best = neighbor
        if best.step != first_step:
            break
    return best


def _solve(matrix: FloatArray, moments: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The lower Cholesky factor, and the solution. Unlike SciPy, NumPy lets other threads run while it factorises."""
    factor = np.linalg.cholesky(matrix)
    return factor, linalg.cho_solve((factor.T, False), moments, check_finite=False)


def _normal_equations(design: AnyArray, rows: Examples, link: Link) -> tuple[FloatArray, FloatArray]:
    roots = np.sqrt(rows.weights)[:, None]
    weighted = design * roots
    return weighted.T @ weighted, weighted.T @ (roots * (_residuals(rows, link) - _mean_residuals(rows, link)))


def _gradient_metric(basis: _Basis, solution: FloatArray, inputs: AnyArray) -> FloatArray:
    """The mean outer product of the network's gradients. Its entries off the diagonal are noisy, so they are halved."""
    coefficients, slopes = basis.split(solution)
    points = inputs @ basis.projection
    reciprocals = 1 / _multiquadrics(points, basis.centres)
    metric = np.zeros((inputs.shape[1], inputs.shape[1]))
    for output in range(solution.shape[1]):
        pulls = reciprocals * coefficients[:, output].astype(np.float32)
        along_axes = points * pulls.sum(axis=1, keepdims=True) - pulls @ basis.centres
        gradients = along_axes @ basis.projection.T + slopes[:, output]
        metric += gradients.T @ gradients
    return (metric + np.diag(np.diag(metric))) / (np.trace(metric) or 1.0)


def _maximum_likelihood(rows: Examples, link: Link, fit: _RidgeFit) -> tuple[FloatArray, FloatArray]:
    """The coefficients and the intercepts that are likeliest under the link, with as strong a penalty as the fit's.

    The least-squares problem has nearly the same curvature, so after a change of variables by its Cholesky factor,
    L-BFGS needs only a few steps.
    """
    if link.name == "identity":
        return fit.solution, _mean_residuals(rows, link)
    curvature = 1.0
    if link.name == "logit":
        frequencies = link.inverse(rows.offsets) + fit.design @ fit.solution.astype(np.float32)
        frequencies = np.clip(frequencies, 0.02, 0.98)
        curvature = float(np.mean(frequencies * (1 - frequencies)))
    outputs, root_total = rows.outcomes.shape[1], np.sqrt(rows.weights.sum())
    # The starting losses are subtracted below, so that the optimiser's relative tolerance applies to the improvement.
    first_losses = link.losses(rows.outcomes, rows.offsets)

    def parameters(variables: FloatArray) -> tuple[FloatArray, FloatArray]:
        scaled = variables.reshape(-1, outputs) / np.sqrt(curvature)
        solution = linalg.solve_triangular(fit.factor, scaled[1:], lower=True, trans="T", check_finite=False)
        return solution, scaled[0] / root_total

    def loss_and_gradient(variables: FloatArray) -> tuple[float, FloatArray]:
        solution, intercepts = parameters(variables)
        scores = rows.offsets + intercepts + fit.design @ solution.astype(np.float32)
        errors = rows.weights[:, None] * (link.inverse(scores) - rows.outcomes)
        penalty_gradient = curvature * (fit.penalty @ solution)
        penalty = (solution * penalty_gradient).sum() / 2
        loss = rows.weights @ (link.losses(rows.outcomes, scores) - first_losses) + penalty
        by_solution = fit.design.T @ errors.astype(np.float32) + penalty_gradient
        by_variables = linalg.solve_triangular(fit.factor, by_solution, lower=True, check_finite=False)
        return loss, np.vstack([errors.sum(axis=0) / root_total, by_variables]).ravel() / np.sqrt(curvature)

    start = np.zeros((1 + len(fit.solution)) * outputs)
    options = {"maxiter": _LIKELIHOOD_STEPS, "ftol": 1e-4}
    return parameters(optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options).x)


def _residuals(rows: Examples, link: Link) -> FloatArray:
    return rows.outcomes - link.inverse(rows.offsets)


def _mean_residuals(rows: Examples, link: Link) -> FloatArray:
    return np.average(_residuals(rows, link), axis=0, weights=rows.weights)


def _multiquadrics(points: AnyArray, centres: AnyArray) -> AnyArray:
    """sqrt(distance² + floor) for each point and centre. The work is done in place, since the result is large."""
    squares = points @ (-2 * centres.T)
    squares += (points**2).sum(axis=1, keepdims=True)
    squares += (centres**2).sum(axis=1) + MULTIQUADRIC_FLOOR
    np.maximum(squares, MULTIQUADRIC_FLOOR, out=squares)
    return np.sqrt(squares, out=squares)


def _root_mean_square(points: AnyArray) -> float:
    """The usual length of the points, or 1 if they all lie at the origin."""
    return float(np.sqrt((points**2).sum(axis=1).mean())) or 1.0
