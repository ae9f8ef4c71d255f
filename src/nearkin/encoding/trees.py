"""A sum of decision trees, as plain arrays."""

from typing import Any, NamedTuple, Self

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray, State
from nearkin.search.threads import blocks, run

# This many rows' features stay in the CPU's cache while all the trees pass over them.
_ROWS_PER_TASK = 256
_TYPES = {
    "roots": np.int64,
    "outputs": np.int64,
    "splits": np.int32,
    "offsets": np.int32,
    "thresholds": np.float32,
    "children": np.int32,
    "values": np.float32,
    "lookups": np.uint8,
}


class Trees(NamedTuple):
    """Tree t starts at node ``roots[t]`` and adds to score ``outputs[t]``. Children come after their parents.

    A row goes to a node's second child if its feature ``splits[node]`` is above the threshold. Where that is the code
    of a category, the node has an offset that is not negative, and compares ``lookups[offset + code]`` instead.
    """

    roots: IntArray
    outputs: IntArray
    splits: AnyArray
    offsets: AnyArray
    thresholds: AnyArray
    children: AnyArray
    values: AnyArray
    lookups: AnyArray

    @classmethod
    def of(cls, *arrays: AnyArray) -> Self:
        return cls(*(np.array(each, dtype, order="C") for each, dtype in zip(arrays, _TYPES.values(), strict=True)))

    @classmethod
    def mean_of(cls, models: list[Self]) -> Self:
        shifted, nodes, looked = [], 0, 0
        for each in models:
            offsets = np.where(each.offsets < 0, -1, each.offsets + looked)
            moved = each._replace(roots=each.roots + nodes, children=each.children + nodes, offsets=offsets)
            shifted.append(moved._replace(values=each.values / len(models)))
            nodes, looked = nodes + len(each.values), looked + len(each.lookups)
        return cls.of(*map(np.concatenate, zip(*shifted, strict=True)))

    def scores(self, features: AnyArray, outputs: int, n_jobs: int | None) -> FloatArray:
        """Of shape (rows, outputs), for float32 features."""
        return self._sums(features, np.empty(0, np.int64), (1, outputs), n_jobs)[:, 0]

    def contributions(self, features: AnyArray, owners: IntArray, shape: tuple[int, int]) -> FloatArray:
        """What the features of each owner add to the scores along the rows' paths: (rows, owners, outputs)."""
        return self._sums(features, owners, shape, None)

    def export(self) -> dict[str, Any]:
        return dict(zip(_TYPES, self, strict=True))

    @classmethod
    def restore(cls, state: State, levels: IntArray, outputs: int) -> Self:
        """``levels`` counts each feature's codes. Compiled code checks no bounds, so every index is checked here."""
        trees = cls.of(*(state[name] for name in _TYPES))
        nodes = np.arange(len(trees.values))
        ranges = (trees.roots, len(nodes)), (trees.children, len(nodes)), (trees.splits, len(levels))
        if (
            {each.shape for each in (trees.splits, trees.offsets, trees.thresholds, trees.values)} == {nodes.shape}
            and (trees.children.shape, trees.lookups.ndim, trees.roots.ndim) == ((len(nodes), 2), 1, 1)
            and trees.roots.shape == trees.outputs.shape
            and all(((each >= 0) & (each < end)).all() for each, end in (*ranges, (trees.outputs, outputs)))
            and ((trees.children[:, 0] == nodes) | (trees.children.min(axis=1) > nodes)).all()
            and np.isfinite(trees.values).all()
        ):
            codes, offsets = levels[trees.splits[trees.offsets >= 0]], trees.offsets[trees.offsets >= 0]
            if ((codes > 0) & (offsets + codes <= len(trees.lookups))).all():
                return trees
        raise ValueError("The trees do not match the columns.")

    def _sums(self, features: AnyArray, owners: IntArray, shape: tuple[int, int], n_jobs: int | None) -> FloatArray:
        from nearkin._compiled.trees import add_path_changes

        sums = np.zeros((len(features), *shape))
        spans = blocks(len(features), _ROWS_PER_TASK)
        run(lambda span: add_path_changes(features[span], *self, owners, sums[span]), spans, n_jobs)
        return sums
