"""How many sites one interpolation system may hold."""

from nearkin.base.validation import check_count

MOST_NEIGHBORS = 2_000


def check_neighbors(n_neighbors: int | None, max_sites: int, sites: int) -> int | None:
    """The sites in each query's system, or ``None`` for one system of them all."""
    if n_neighbors is None:
        if sites > check_count("max_sites", max_sites):
            raise ValueError(
                f"A global fit of {sites:,} sites needs {8e-9 * sites**2:,.1f} GB of memory. Set n_neighbors, such "
                f"as n_neighbors=30, to interpolate locally, or raise max_sites from {max_sites:,}."
            )
        return None
    if (k := min(check_count("n_neighbors", n_neighbors), sites)) > MOST_NEIGHBORS:
        raise ValueError(f"n_neighbors must be at most {MOST_NEIGHBORS:,}, or None for all sites; got {k:,}.")
    return k
