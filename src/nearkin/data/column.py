"""The former home of ``Column``, until its last importers take it from ``table``."""

from nearkin.data.table import Column, label_of

__all__ = ["Column", "label_of"]
