"""Exact, fast instance-based learning that shows the examples behind every answer.

The names in ``__all__`` are the public interface, with those of ``nearkin.diagnostics``, ``nearkin.plots`` and
``nearkin.distributed``. Every other module is internal.
"""

import sys

import lazy_loader

from nearkin.storage.old_names import OldModuleFinder

__version__ = "0.1.0"

# Names load on first use, from the list in __init__.pyi, so that `nearkin --help` need not import scikit-learn.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
# Submodules load too, but stay unlisted: `import *` and `help` would need Dask, which is optional.
__all__ = [name for name in _names if name not in ("diagnostics", "distributed", "plots")]
__dir__ = __all__.copy

# The finder comes last, so Python asks it only about modules that do not exist, as when an old pickle is opened.
sys.meta_path.append(OldModuleFinder())
