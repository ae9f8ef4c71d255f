"""The command line.

``nearkin --help`` must be quick, and it loads every module that declares a command. So those modules, and the ones
that they import at the top (``options`` and ``terminal``), import NumPy, polars and the estimators
only inside functions.
"""

from nearkin.cli.app import main

__all__ = ["main"]
