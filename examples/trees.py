"""Boosts trees on scikit-learn's breast-cancer data, each rank holding a shard of the rows.

    paceline run -n 4 -- python examples/trees.py

Ranks add up histograms of their gradients, and each picks the same splits from the sums. The
gradients are fixed-point integers, whose sums are exact in any order. So the trees are the same,
bit for bit, whatever the number of ranks.
"""

import hashlib
from typing import NamedTuple

import numpy as np
import paceline
from numpy.typing import NDArray
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

TREES = 40
DEPTH = 3
BINS = 64
LEARNING_RATE = 0.3
ONE = 2**32  # 1.0 in fixed point, which leaves room to add up 2**31 rows
L2 = 1.0 * ONE


class Tree(NamedTuple):
    """A full binary tree. From node i, go to 2i + 2 above its threshold, and else to 2i + 1."""

    features: Integers
    thresholds: Floats
    leaves: Floats

    def descend(self, rows: Floats, nodes: Integers) -> Integers:
        values = rows[np.arange(len(rows)), self.features[nodes]]
        return 2 * nodes + np.where(values > self.thresholds[nodes], 2, 1)

    def predict(self, rows: Floats) -> Floats:
        nodes = np.zeros(len(rows), np.int64)
        for _ in range(DEPTH):
            nodes = self.descend(rows, nodes)
        return self.leaves[nodes - len(self.features)]


def load() -> tuple[Floats, Floats, Integers, Integers]:
    """Training rows, held-out rows, and the labels of each."""
    rows, labels = load_breast_cancer(return_X_y=True)
    return tuple(train_test_split(rows, labels, test_size=0.2, random_state=0, stratify=labels))


def bin_edges(comm: paceline.Communicator, rows: Floats) -> Floats:
    """Each feature's bin edges. They span all ranks' rows, so the sharding does not matter."""
    low = comm.allreduce(rows.min(axis=0, initial=np.inf), "min")
    high = comm.allreduce(rows.max(axis=0, initial=-np.inf), "max")
    return np.linspace(low, high, BINS + 1, axis=1, dtype=np.float64)[:, 1:-1]


def grow(
    comm: paceline.Communicator, rows: Floats, edges: Floats, bins: Integers, slopes: Integers
) -> Tree:
    """Grows a tree with one allreduce per level. `slopes` has each row's gradient and Hessian."""
    tree = Tree(np.zeros(2**DEPTH - 1, np.int64), np.zeros(2**DEPTH - 1), np.zeros(2**DEPTH))
    nodes = np.zeros(len(rows), np.int64)
    for depth in range(DEPTH):
        width, first = 2**depth, 2**depth - 1
        histogram = np.zeros((width, len(edges), BINS, 2), np.int64)
        np.add.at(histogram, (nodes[:, None] - first, np.arange(len(edges)), bins), slopes[:, None])
        comm.allreduce(histogram, out=histogram, label="histogram")

        below = histogram.cumsum(axis=2)
        sides = np.stack([below, below[:, :, -1:] - below])[:, :, :, :-1]
        steps = -sides[..., 0] / (sides[..., 1] + L2)
        gains = -(steps * sides[..., 0]).sum(axis=0)
        feature, edge = np.divmod(gains.reshape(width, -1).argmax(axis=1), BINS - 1)
        tree.features[first : first + width] = feature
        tree.thresholds[first : first + width] = edges[feature, edge]
        nodes = tree.descend(rows, nodes)
    tree.leaves[:] = LEARNING_RATE * steps[:, np.arange(width), feature, edge].T.ravel()
    return tree


def train(comm: paceline.Communicator, rows: Floats, labels: Integers) -> list[Tree]:
    """Fits trees to the rows of all ranks, with the logistic loss."""
    edges = bin_edges(comm, rows)
    bins = (rows[:, :, None] > edges).sum(axis=2)
    scores, trees = np.zeros(len(rows)), []
    for _ in range(TREES):
        chance = 1 / (1 + np.exp(-scores))
        slopes = np.stack([chance - labels, chance * (1 - chance)], axis=1)
        trees.append(grow(comm, rows, edges, bins, np.rint(slopes * ONE).astype(np.int64)))
        scores += trees[-1].predict(rows)
    return trees


def digest(trees: list[Tree]) -> str:
    return hashlib.sha256(b"".join(part.tobytes() for tree in trees for part in tree)).hexdigest()


def main() -> None:
    rows, test_rows, labels, test_labels = load()
    with paceline.connect() as comm:
        mine = slice(comm.rank, None, comm.size)
        trees = train(comm, rows[mine], labels[mine])
        if comm.rank == 0:
            scores = np.sum([tree.predict(test_rows) for tree in trees], axis=0)
            print(f"{comm.size} ranks grew {len(trees)} trees (SHA-256 {digest(trees)[:16]})")
            print(f"held-out accuracy: {np.mean((scores > 0) == test_labels):.2%}")


if __name__ == "__main__":
    main()
