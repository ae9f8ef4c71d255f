"""Read and check the arguments of the table models, some of which the encoder and the cleaning tools share."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin._errors import RowError
from nearkin.base.targets import check_same_order
from nearkin.base.validation import check_choice, check_jobs, check_positive
from nearkin.data.inference import ColumnTypes, infer_types
from nearkin.data.schema import Schema
from nearkin.data.table import Table, find_column, to_table
from nearkin.encoding.vectors import Encoding
from nearkin.store.labels import Labels
from nearkin.tabular.training import FitOptions

_METRIC_ORDERS = {"auto": 2, "manhattan": 1, "euclidean": 2}
_OTHER_COLUMNS = "*"


class TableReading:
    """Reads raw tables, and shows what was made of their columns."""

    id_column: Any
    column_types: Mapping[Any, Any] | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @property
    def column_types_(self) -> dict[str, str]:
        """The type of each column, as inferred or given."""
        return dict(self._schema().kinds)

    @property
    def notes_(self) -> list[str]:
        """Sentences on the columns that were set aside, and on cells that could not be read."""
        return list(self._schema().notes)

    def _schema(self) -> Schema:
        raise NotImplementedError

    def _read(
        self, X: Data, default_types: Mapping[str, str] | None = None, *, warn: bool = True
    ) -> tuple[Table, ColumnTypes, Schema]:
        """The table of a fit and its types. The user's ``column_types`` overrule the ``default_types``."""
        table = to_table(X)
        if not table.rows or not table.columns:
            shape = (table.rows, len(table.columns))
            lacking = "sample" if not table.rows else "feature"
            raise ValueError(f"Found a table with 0 {lacking}(s) (shape={shape}) while a minimum of 1 is required.")
        id_column = None if self.id_column is None else table.find(self.id_column)
        overrides = self.column_types
        if default_types and isinstance(overrides, Mapping | None):
            overrides = {**default_types, **(overrides or {})}
        types = infer_types(table, overrides, id_column)
        return table, types, Schema.of(table, types, id_column, warn=warn)

    def _name_features(self, schema: Schema) -> None:
        self.n_features_in_ = len(schema.kinds)
        vars(self).pop("feature_names_in_", None)
        if schema.named:
            self.feature_names_in_ = np.array(list(schema.kinds), dtype=object)


class TableInput(TableReading):
    """Weighs the columns too."""

    attribute_weights: Any
    metric: str
    random_state: Any
    n_jobs: int | None

    @property
    def attribute_weights_(self) -> dict[str, float]:
        """How much each column matters: at most 1 if learned, and 0 if it is set aside."""
        schema, weights = self._schema(), self._importances()
        return {name: weights.get(name, 0.0) for name in schema.kinds if name != schema.id_column}

    @property
    def metric_(self) -> str:
        """``"manhattan"`` or ``"euclidean"``: the distance between encoded rows."""
        return "manhattan" if self._layout()[1].p == 1 else "euclidean"

    def _layout(self) -> tuple[Schema, Encoding]:
        raise NotImplementedError

    def _schema(self) -> Schema:
        return self._layout()[0]

    def _importances(self) -> dict[str, float]:
        return self._layout()[1].column_weights()

    def _fit_options(self, schema: Schema) -> FitOptions:
        check_jobs(self.n_jobs)
        p = _METRIC_ORDERS[check_choice("metric", self.metric, tuple(_METRIC_ORDERS))]
        given, learned = self._given_weights(schema)
        return FitOptions(given, learned, p, check_random_state(self.random_state), self.n_jobs)

    def _given_weights(self, schema: Schema) -> tuple[dict[str, float] | None, frozenset[str]]:
        """The weights that are given, and the columns beside them whose weights are to be learned."""
        given = self.attribute_weights
        if given is None or isinstance(given, str):
            is_learned = given and check_choice("attribute_weights", given, ("auto", "uniform")) == "auto"
            return None if is_learned else {}, frozenset()
        if not hasattr(given, "items"):
            if isinstance(given, numbers.Number) or len(given) != len(schema.kinds):
                raise ValueError(
                    f"attribute_weights must be 'auto', 'uniform', a dict or a number per column; got {given!r}."
                )
            given = dict(zip(schema.kinds, given, strict=True))
        given = dict(given.items())
        rest = given.pop(_OTHER_COLUMNS, 1.0) if _OTHER_COLUMNS not in schema.kinds else 1.0
        named = {find_column(name, schema.kinds, schema.named): weight for name, weight in given.items()}
        named = dict.fromkeys(schema.used, rest) | named
        learned = frozenset(name for name, weight in named.items() if isinstance(weight, str) and weight == "auto")
        weights = {
            name: check_positive(f"attribute_weights[{name!r}], unless 'auto',", weight, allow_zero=True)
            for name, weight in named.items()
            if name not in learned
        }
        if schema.used and not any(weights.get(name, 1.0) for name in schema.used):
            raise ValueError("attribute_weights gives every usable column the weight 0.")
        return weights, learned


def time_column_of(setting: Any, kinds: Mapping[str, str], named: bool = True) -> str | None:
    """The column that a ``time_column`` parameter means, among columns of these kinds."""
    if setting is None:
        return None
    if isinstance(setting, str) and setting == "auto":
        dates = [name for name, kind in kinds.items() if kind == "date"]
        return dates[0] if len(dates) == 1 else None
    name = find_column(setting, kinds, named)
    if kinds[name] != "date":
        raise ValueError(f"time_column must hold dates, but column {name!r} has the type {kinds[name]!r}.")
    return name


def check_exposure(exposure: Data, rows: int, X: Data = None) -> FloatArray:
    """A positive number for each row, from one such number or from one for each."""
    try:
        check_same_order(X, exposure)
    except ValueError:
        raise ValueError(
            "X and exposure have the same index in a different order. Pass exposure.loc[X.index]."
        ) from None
    try:
        values = np.array(exposure, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError("exposure must be numbers: the time or the size that each row is counted over.") from None
    if values.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"exposure has shape {values.shape}, but X has {rows} rows: expected ({rows},).")
    values = np.resize(values, rows)
    is_valid = np.isfinite(values) & (values > 0)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise RowError("", row, None, f" has the exposure {values[row]:g}, which is not a positive number.")
    return values


def check_constraints(constraints: Any, schema: Schema) -> dict[str, int]:
    """The direction of each column that ``monotonic_cst`` constrains. As in scikit-learn, it may also list them all."""
    if constraints is None:
        return {}
    if not isinstance(constraints, Mapping):
        if np.shape(constraints) != (len(schema.kinds),):
            raise ValueError(f"monotonic_cst must be a dict such as {{'area': 1, 'age': -1}}; got {constraints!r}.")
        constraints = dict(zip(schema.kinds, constraints, strict=True))
    directions = {}
    for given, direction in constraints.items():
        name = find_column(given, schema.kinds, schema.named)
        if direction not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst[{name!r}] must be 1, -1 or 0; got {direction!r}.")
        if direction == 0 or name not in schema.used:
            continue
        if schema.kinds[name] not in ("number", "ordered", "boolean"):
            raise ValueError(
                f"monotonic_cst needs numbers, booleans or an ordered category, but column {name!r} has the type "
                f"{schema.kinds[name]!r}. column_types can give a category's levels in order."
            )
        directions[name] = int(direction)
    return directions


def check_classes(y: AnyArray, options: FitOptions) -> None:
    """Refuse settings that do not suit the classes of these rows."""
    _, labels = Labels.none(y).with_rows(y)
    if options.class_weight is not None and not labels.weights(options.class_weight, strict=True).any():
        raise ValueError("class_weight gives every class the weight 0.")
    if options.monotonic and len(labels.classes) > 2:
        raise ValueError(f"monotonic_cst needs two classes, but y has {len(labels.classes)}.")
