"""Trains a small network on scikit-learn's digits, data-parallel.

    paceline run -n 4 -- python examples/digits.py

Every rank draws the same global batch, takes its own share of it, and adds its gradient to the
others'. So any number of ranks gives the same result as one process, apart from rounding.
"""

import argparse
import hashlib
import itertools
import math
from collections.abc import Iterator

import numpy as np
import paceline
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

SHAPES = [(64, 128), (128,), (128, 10), (10,)]
BATCH = 64
LEARNING_RATE = 0.1
MOMENTUM = 0.9


def load() -> tuple[Floats, Floats, Integers, Integers]:
    """Training images, held-out images, and the labels of each."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    return tuple(train_test_split(images, labels, test_size=0.2, random_state=0, stratify=labels))


def layers(flat: Floats) -> list[Floats]:
    """Views of each weight matrix and bias. They share one array, so a step needs one call."""
    ends = list(itertools.accumulate(math.prod(shape) for shape in SHAPES))
    return [part.reshape(shape) for part, shape in zip(np.split(flat, ends), SHAPES, strict=False)]


def initial_weights(seed: int) -> Floats:
    count = sum(math.prod(shape) for shape in SHAPES)
    return np.random.default_rng(seed).normal(0, 0.1, count).astype(np.float32)


def batches(examples: int, epoch: int) -> Iterator[Integers]:
    order = np.random.default_rng(epoch).permutation(examples)
    return (order[start : start + BATCH] for start in range(0, examples, BATCH))


def forward(weights: Floats, images: Floats) -> tuple[Floats, Floats]:
    w1, b1, w2, b2 = layers(weights)
    hidden = np.maximum(images @ w1 + b1, 0)
    return hidden, hidden @ w2 + b2


def backward(weights: Floats, images: Floats, labels: Integers, gradient: Floats) -> float:
    """Returns the summed cross-entropy loss, and writes its gradient into `gradient`."""
    hidden, scores = forward(weights, images)
    delta = np.exp(scores - scores.max(axis=1, keepdims=True))
    delta /= delta.sum(axis=1, keepdims=True)
    rows = np.arange(len(labels))
    loss = -np.log(delta[rows, labels]).sum()
    delta[rows, labels] -= 1
    hidden_delta = delta @ layers(weights)[2].T * (hidden > 0)
    parts = images.T @ hidden_delta, hidden_delta.sum(0), hidden.T @ delta, delta.sum(0)
    for view, part in zip(layers(gradient), parts, strict=True):
        view[...] = part
    return float(loss)


def train(comm: paceline.Communicator, images: Floats, labels: Integers, epochs: int) -> Floats:
    weights: Floats = comm.broadcast(initial_weights(seed=comm.rank), root=0)
    gradient, velocity = comm.empty(weights.shape, weights.dtype), np.zeros_like(weights)
    for epoch in range(1, epochs + 1):
        loss = 0.0
        for batch in batches(len(labels), epoch):
            mine = np.array_split(batch, comm.size)[comm.rank]
            loss += backward(weights, images[mine], labels[mine], gradient)
            comm.allreduce(gradient, out=gradient, label="gradient")
            velocity = MOMENTUM * velocity + gradient / len(batch)
            weights -= LEARNING_RATE * velocity
        loss = float(comm.allreduce(loss, label="loss")) / len(labels)
        if comm.rank == 0:
            print(f"epoch {epoch:2}/{epochs}  loss {loss:.4f}")
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a classifier of digits, data-parallel.")
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs
    images, test_images, labels, test_labels = load()

    with paceline.connect() as comm:
        if comm.rank == 0:
            print(f"training on {len(labels)} digits with {comm.size} ranks")
        weights = train(comm, images, labels, epochs)
        digests = comm.allgather(np.array(hashlib.sha256(weights.tobytes()).hexdigest()))
        if len(set(digests)) > 1:
            raise SystemExit(f"the ranks' weights differ: {digests}")
        if comm.rank == 0:
            right = forward(weights, test_images)[1].argmax(axis=1) == test_labels
            print(f"all {comm.size} ranks hold the same weights (SHA-256 {digests[0][:16]})")
            print(f"held-out accuracy: {right.mean():.2%}")


if __name__ == "__main__":
    main()
