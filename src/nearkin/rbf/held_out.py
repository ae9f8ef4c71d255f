"""An RBF network's shortcut for ``LeaveOneOutSearch``."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from sklearn.base import clone

from nearkin._arrays import Data, FloatArray
from nearkin.base.contract import Setting
from nearkin.base.eager import unless_auto
from nearkin.base.validation import check_positive
from nearkin.linear.ridge import RidgePath
from nearkin.rbf.network import RBFNetwork
from nearkin.rbf.network_training import TUNED_WIDTHS, OutputLayer
from nearkin.rbf.rows import Rows


def held_out_outputs(
    fitted: RBFNetwork, settings: Sequence[Setting], y: Data, rows: Rows
) -> Iterator[FloatArray | None]:
    """For each setting, each row's outputs from an output layer fitted without it. The units stay as they are.

    Units that were fitted to the targets would give the rows away, so for those ``None`` asks for refits.
    """
    models = [clone(fitted).set_params(**setting) for setting in settings]
    alphas = [unless_auto("alpha", model.alpha, check_positive, allow_zero=True) for model in models]
    layers: dict[tuple[str, str], OutputLayer] = {}
    for model, alpha in zip(models, alphas, strict=True):
        if model.refine_iterations or (isinstance(model.centers, str) and model.centers == "greedy"):
            yield None
            continue
        if not (isinstance(model.width, str) or isinstance(fitted.width, str)):
            model.set_params(centers=fitted.centers_, n_centers="auto")
        # One ridge path serves every alpha, unless alpha has a say in the units or is itself to be chosen.
        apart = alpha is None or (isinstance(model.width, str) and model.width in TUNED_WIDTHS)
        if (key := (str(np.asarray(model.width).tolist()), str(alpha) * apart)) not in layers:
            units = model.fit(rows.all_points, y, rows.weights)._units
            parts = functools.partial(rows.stream, units.activations, len(units.widths))
            weakest = min(each for each in (*alphas, model.alpha_) if each is not None)
            layers[key] = OutputLayer(units, RidgePath.of(parts, weakest), model.alpha_, np.nan)
        layer = layers[key] if alpha is None else replace(layers[key], alpha=alpha)
        outputs, unsure = layer.leave_one_out(rows, fitted.n_jobs)
        yield None if unsure.any() else outputs
