"""Regression with a network of Gaussian units."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np

from nearkin._arrays import Data, FloatArray, State
from nearkin.base.contract import Setting
from nearkin.base.eager import check_coefficients, every_weight, weighted_rows
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import fitting
from nearkin.base.targets import Regressor
from nearkin.base.validation import check_points, check_targets
from nearkin.linear.solver import mean_and_spread
from nearkin.rbf.held_out import held_out_outputs
from nearkin.rbf.network import RBFNetwork
from nearkin.rbf.rows import Rows


class RBFNetworkRegressor(Regressor, RBFNetwork):
    """A radial basis function network: f(x) = intercept + sum of coef[u] x exp(-d(centers[u], x)² / 2 widths[u]²).

    By default it chooses its own size, widths and ridge.

    {parameters}
    coef_ : ndarray of shape (units,) or (outputs, units)
    intercept_ : float or ndarray of shape (outputs,)

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin import RBFNetworkRegressor
    >>> x = np.linspace(0, 6, 50)
    >>> model = RBFNetworkRegressor(10, random_state=0).fit(x[:, None], np.sin(x))
    >>> model.predict([[np.pi / 2], [4.0]]).round(2)
    array([ 1.  , -0.76])
    """

    __module__ = "nearkin"

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Place and size the units, then fit their coefficients.

        Parameters
        ----------
        X : array or table of shape (rows, columns)
        y : array of shape (rows,) or (rows, outputs)
        sample_weight : array of shape (rows,), optional
            A row of weight 3 counts as three copies of it.
        """
        with fitting(self, X, y):
            points = check_points(self, X, reset=True)
            points, targets, weights = weighted_rows(sample_weight, points, check_targets(self, y, len(points)))
            table = targets.reshape(len(targets), -1)
            offsets, spreads = _target_scales(table, weights)
            layer, _ = self._train(points, table, weights, partial(_standardised, offsets, spreads))
            slopes, intercepts = layer.path.solve(layer.alpha)
            with np.errstate(over="ignore"):
                slopes, intercepts = (slopes * spreads).T.copy(), offsets + intercepts * spreads
            check_coefficients(slopes, intercepts)
            self.coef_, self.intercept_ = (
                (slopes[0], float(intercepts[0])) if targets.ndim == 1 else (slopes, intercepts)
            )
        return self

    def predict(self, X: Data) -> FloatArray:
        """The network's outputs, of shape (queries,) or (queries, outputs).

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        return self._target.decode(self._predictions(X))

    def explain(self, X: Data) -> Explanation:
        """Each unit's ``id``, ``distance``, activation as ``value``, coefficient as ``weight``, and ``contribution``.

        Id -1 is the intercept. The contributions add up to the prediction.

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        explanation = self._explain(X, self._predictions(X), np.arange(np.size(self.intercept_)), "the prediction")
        return self._target.decode_explanation(explanation)

    def _predictions(self, X: Data) -> FloatArray:
        outputs = self._outputs(X)
        return outputs[:, 0] if self.coef_.ndim == 1 else outputs

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[FloatArray | None]:
        points = self._queries(X)
        targets, weights = check_targets(self, y, len(points)), every_weight(sample_weight, len(points))
        offsets, spreads = _target_scales(table := targets.reshape(len(targets), -1), weights)
        rows = Rows.as_given(points, table, weights, partial(_standardised, offsets, spreads))
        for outputs in held_out_outputs(self, settings, y, rows):
            yield None if outputs is None else (offsets + outputs * spreads).reshape(targets.shape)

    def _restore(self, state: State) -> None:
        self._restore_layers(state, np.shape(state["intercept"])[:1])


def _standardised(offsets: FloatArray, spreads: FloatArray, targets: FloatArray) -> FloatArray:
    return (targets / 2 - offsets / 2) / spreads * 2  # The difference of halves cannot overflow.


def _target_scales(targets: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Offsets and divisors that give every output the same say in the choice of widths and ridge."""
    offsets, spreads = mean_and_spread(targets, weights)
    return offsets, np.where(spreads > 0, spreads, np.maximum(np.abs(offsets), 1e-300))
