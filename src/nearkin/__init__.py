"""Predict from examples, and see the examples behind every answer.

Where to start:

- For a raw table with numbers, categories, dates and gaps, use ``TableClassifier`` or ``TableRegressor``.
- To search arrays or embeddings, use ``NearestNeighbors``. The names in ``sklearn.neighbors`` are all here too.
- For a curve, use ``LoessRegressor`` or ``lowess``. For a map, use ``KrigingRegressor`` or ``ShepardRegressor``.
- To clean a table, use ``TableImputer``, ``TableOutlierDetector``, ``near_duplicates`` and ``match_rows``.
- To judge a model, use ``nearkin.diagnostics`` and ``write_report``. To draw it, use ``nearkin.plots``.

>>> import nearkin
>>> penguins = nearkin.load_penguins()
>>> X, y = penguins.drop(columns="species"), penguins["species"]
>>> model = nearkin.TableClassifier().fit(X[1:], y[1:])
>>> model.predict(X[:1]).tolist()
['Adelie']

``model.explain(X[:1])`` then shows the rows behind that answer. In a shell, try ``nearkin demo``.

The public names are those in ``__all__``, here and in ``nearkin.diagnostics``, ``nearkin.plots`` and
``nearkin.distributed``. Every other module is internal.
"""

import sys

import lazy_loader

from nearkin.storage.old_names import OldModuleFinder

__version__ = "0.3.0"

# Names load on first use, from the list in __init__.pyi, so that `nearkin --help` need not import scikit-learn.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("diagnostics", "distributed", "plots")]


def __dir__() -> list[str]:
    """``distributed`` is left out, since ``help`` loads every listed name, and that one needs Dask."""
    return sorted([*__all__, "diagnostics", "plots"])


# The finder comes last, so Python asks it only about modules that do not exist, as when an old pickle is opened.
sys.meta_path.append(OldModuleFinder())
