"""Naive reference implementations of the models' formulas and the optimizers' steps."""

import math
from itertools import combinations

import numpy as np


def compute_pair_key(feature_id):
    """Return the low 32 bits of SplitMix64 of `feature_id` + 1, with the lowest bit set."""
    word = (feature_id + 1) * 0x9E3779B97F4A7C15 % 2**64
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        word = (word ^ word >> shift) * factor % 2**64
    return (word ^ word >> 31) % 2**32 | 1


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def get_weights(model):
    return {name: array.astype(float) for name, array in model.weights().items()}


def compute_score(model, weights, row):
    """Return the score of `row`, a list of (field, id, value) entries that the model knows."""
    spec, features = model.trained.spec, model.trained.features
    row_norm = np.sqrt(sum(x * x for _, _, x in row)) if spec.normalize and row else 1
    entries = [
        (features.fields.tolist().index(f), features.ids.tolist().index(j), x / row_norm)
        for f, j, x in row
    ]
    total = weights["bias"][0] if "bias" in weights else 0.0
    if "linear" in weights:
        total += sum(weights["linear"][j] * x for _, j, x in entries)
    for (f, i, x), (g, j, y) in combinations(entries, 2):
        if spec.model_type == "ffm":
            total += weights["latent"][i, g] @ weights["latent"][j, f] * x * y
        elif spec.model_type == "fm":
            total += weights["latent"][i] @ weights["latent"][j] * x * y
        elif spec.model_type == "fwfm":
            weight = weights["field_weights"][min(f, g), max(f, g)]
            total += weight * weights["latent"][i] @ weights["latent"][j] * x * y
        elif spec.model_type == "poly2":
            product = compute_pair_key(int(features.ids[i])) * compute_pair_key(
                int(features.ids[j])
            )
            total += weights["pairs"][product % 2**32 >> 32 - spec.pair_bits] * x * y
    if spec.model_type == "plm":
        gates, experts = (
            sum((weights[name][j] * x for _, j, x in entries), np.zeros(spec.regions))
            for name in ("gates", "experts")
        )
        gate_weights = np.exp(gates) / np.exp(gates).sum()
        probability = gate_weights @ sigmoid(experts)
        total += (
            np.log(probability / (1 - probability))
            if spec.task == "binary"
            else gate_weights @ experts
        )
    return total


def compute_loss(model, weights, row, label):
    spec, row_score = model.trained.spec, compute_score(model, weights, row)
    if spec.task == "regression":
        return (row_score - (label - spec.label_mean) / spec.label_scale) ** 2 / 2
    if spec.task == "poisson":
        mean = np.exp(spec.label_mean)
        return (mean * np.exp(row_score) - label * row_score) / max(mean, 1)
    return np.logaddexp(0, row_score) - label * row_score


def compute_numeric_gradient(model, weights, row, label, name, indices):
    gradient = np.zeros_like(weights[name])
    for index in indices:
        original_value, losses = weights[name][index], []
        for step in (1e-5, -1e-5):
            weights[name][index] = original_value + step
            losses.append(compute_loss(model, weights, row, label))
        weights[name][index] = original_value
        gradient[index] = (losses[0] - losses[1]) / 2e-5
    return gradient


def step_adagrad(weight, squares, gradient, learning_rate, l2):
    gradient = np.where(gradient != 0, gradient + l2 * weight, 0)
    squares = squares + gradient**2
    return weight - learning_rate * gradient / np.sqrt(squares), squares


def step_ftrl(weight, squares, sums, gradient, alpha, beta, l1, l2):
    new_squares = squares + gradient**2
    sums = sums + gradient - weight * (np.sqrt(new_squares) - np.sqrt(squares)) / alpha
    unclipped_weight = -(sums - np.sign(sums) * l1) / ((beta + np.sqrt(new_squares)) / alpha + l2)
    return np.where(abs(sums) <= l1, 0, unclipped_weight), new_squares, sums


def compute_list_metrics(ranked, relevant, cutoff):
    """Return the NDCG, average precision and recall of `ranked` at `cutoff`."""
    hits = [item in relevant for item in ranked[:cutoff]]
    ideal = sum(1 / math.log2(rank + 2) for rank in range(min(len(relevant), cutoff)))
    precisions = [sum(hits[: rank + 1]) / (rank + 1) for rank, hit in enumerate(hits) if hit]
    return (
        sum(hit / math.log2(rank + 2) for rank, hit in enumerate(hits)) / ideal,
        sum(precisions) / min(len(relevant), cutoff),
        sum(hits) / len(relevant),
    )
