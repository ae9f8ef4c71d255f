"""The command line. Modules that ``--help`` loads import NumPy, polars and the estimators only inside functions."""

from nearkin.cli.app import main

__all__ = ["main"]
