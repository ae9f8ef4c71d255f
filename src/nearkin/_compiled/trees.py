"""Walk decision trees that are stored as arrays. A leaf is its own child."""

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.jit import compiled


@compiled()
def add_path_changes(
    features: AnyArray,
    roots: IntArray,
    outputs: IntArray,
    splits: AnyArray,
    offsets: AnyArray,
    thresholds: AnyArray,
    children: AnyArray,
    values: AnyArray,
    lookups: AnyArray,
    owners: IntArray,
    sums: FloatArray,
) -> None:
    """Add each tree's leaf to ``sums[row, 0, output]`` or, given each feature's owner, each step to its owner's sum."""
    for tree in range(len(roots)):
        for row in range(len(features)):
            node = roots[tree]
            while children[node, 0] != node:
                value = features[row, splits[node]]
                if offsets[node] >= 0:
                    value = lookups[offsets[node] + int(value)]
                child = children[node, int(value > thresholds[node])]
                if len(owners):
                    sums[row, owners[splits[node]], outputs[tree]] += values[child] - values[node]
                node = child
            if not len(owners):
                sums[row, 0, outputs[tree]] += values[node]
