"""Decomposition of a model's score into main effects and pure pair effects.

This is the functional ANOVA over a `Population`: the components are uncorrelated and have mean 0. A
component's strength is its root mean square over all rows, in the unit of the score.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ffmcli.analysis.population import Population
from ffmcli.models.base.definition import HashedPairs, VectorPairs
from ffmcli.models.trained import TrainedModel
from ffmcli.scoring.field_sums import LatentVectors, list_latent_tensors

_MAX_CANDIDATES = 1000  # per field, in the search for the strongest pairs
MAX_HASHED_FEATURES = 4096  # hashed pairs are looked up for this many most frequent features


class FeaturePair(NamedTuple):
    strength: float
    effect: float
    first_feature: int
    second_feature: int


class Effects(NamedTuple):
    main: np.ndarray  # [features]
    pairs: np.ndarray | None  # the strengths, [fields, fields]
    feature_pairs: list[FeaturePair]  # the strongest first


def compute_effects(model: TrainedModel, population: Population, top: int) -> Effects:
    """Return the effects, with the `top` strongest feature pairs."""
    pair_term, norm = model.layout.pair_term, population.norm
    main = np.zeros(len(model.features))
    if "linear" in model.layout.tensors:
        main = model.read_tensor("linear") * math.sqrt(norm)
    pair_norm = norm**pair_term.norm_power if pair_term else norm
    effects, candidate_count = Effects(np.zeros_like(main), None, []), 200 + 2 * top
    if isinstance(pair_term, HashedPairs):
        effects = _compute_hashed_effects(model, pair_term, population, candidate_count)
    elif pair_term and not lacks_fields(model, population):
        factors = _FactorEffects(model, pair_term, population)
        main, effects = main + factors.linear, factors.compute_pair_effects(candidate_count)
    main, centers, feature_pairs = main + pair_norm * effects.main, 0.0, effects.feature_pairs
    if (feature_fields := population.feature_fields) is not None:
        sums = np.bincount(
            feature_fields, population.expected_values * main, population.field_count
        )
        centers = (sums / np.maximum(population.entries_per_row, 1))[feature_fields]
        feature_pairs = feature_pairs and _remove_mirrored_pairs(feature_pairs, population, top)
    scale = float(pair_norm * model.spec.label_scale)
    return Effects(
        population.compute_deviations(np.arange(len(main)), main, centers) * model.spec.label_scale,
        None if effects.pairs is None else scale * effects.pairs,
        [
            FeaturePair(scale * strength, scale * effect, *features)
            for strength, effect, *features in feature_pairs[:top]
        ],
    )


def lacks_fields(model: TrainedModel, population: Population) -> bool:
    """Return whether the model's pair terms need the field of each id, and it is unknown."""
    return model.needs_fields and population.feature_fields is None


def find_top_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest positive `values`, in descending order of value."""
    threshold = np.sort(values)[-count] if len(values) > count else 0
    indices = np.concatenate(
        [
            np.flatnonzero(values > threshold),
            np.flatnonzero((values == threshold) & (threshold > 0))[:count],
        ]
    )
    return indices[np.argsort(-values[indices], kind="stable")][:count]


def _remove_mirrored_pairs(
    feature_pairs: list[FeaturePair], population: Population, top: int
) -> list[FeaturePair]:
    """Select pairs greedily, each with the effect that the previous ones leave unexplained.

    Centering mirrors one true pair, with the opposite sign, onto the other values of its fields.
    """
    assert population.feature_fields is not None
    effects = np.array([pair.effect for pair in feature_pairs])
    features = np.array([pair[2:] for pair in feature_pairs])
    features = np.take_along_axis(
        features, np.argsort(population.feature_fields[features], axis=1), axis=1
    )
    fields, frequencies = population.feature_fields[features], population.frequencies[features]
    fractions = (
        frequencies
        / np.maximum(population.entries_per_row, 1)[fields]
        * ~population.is_number[features]
    )
    scales, selected = np.sqrt(frequencies.prod(axis=1)), []
    for _ in range(top):
        index = (np.abs(effects) * scales).argmax()
        strength = float(abs(effects[index]) * scales[index])
        if strength <= 1e-4 * feature_pairs[0].strength:
            break
        selected.append(FeaturePair(strength, float(effects[index]), *features[index].tolist()))
        mirror_factors = fractions[index] / np.minimum(fractions[index] - 1, -1e-9)
        mirrored = (fields == fields[index]) * (fractions > 0) * mirror_factors
        effects -= effects[index] * np.where(features == features[index], 1, mirrored).prod(axis=1)
        scales[index] = 0
    return sorted(selected, reverse=True)


def _find_strongest_pairs(
    effects: np.ndarray, rows: np.ndarray, columns: np.ndarray, population: Population, top: int
) -> list[FeaturePair]:
    """Return the `top` pairs in `effects`, whose axes have the features `rows` and `columns`."""
    strengths = np.abs(effects) * np.sqrt(population.frequencies[rows, None], dtype=np.float32)
    strengths *= np.sqrt(population.frequencies[columns], dtype=np.float32)
    # Only these rows can contain one of the `top` pairs.
    best = find_top_indices(strengths.max(axis=1, initial=0), top)
    indices = np.unravel_index(
        find_top_indices(strengths[best].ravel(), top), (len(best), len(columns))
    )
    return [
        FeaturePair(float(strengths[i, j]), float(effects[i, j]), int(rows[i]), int(columns[j]))
        for i, j in zip(best[indices[0]], indices[1], strict=True)
    ]


class _FactorEffects:
    """The effects of a model whose pair term is Σ sign · a · b over two features' factors.

    A feature has one vector for each field, or one for all. Pairs of fields may be weighted.
    """

    def __init__(self, model: TrainedModel, pair_term: VectorPairs, population: Population) -> None:
        self._weights, self._population = model.weights, population
        self._tensors, field_count = list_latent_tensors(model), len(population.features_by_field)
        target_count, width = np.hstack([tensor.offsets for tensor in self._tensors]).shape
        self._pair_weights = LatentVectors.from_model(model).pair_weights
        if not self._pair_weights.size:
            self._pair_weights = np.ones((field_count, field_count), np.float32)
        self._basis: np.ndarray | None = None
        self._signs = np.ones(width, np.float32)
        self.linear = np.zeros(len(population.frequencies))

        # The field sums S of the mean row, as `ffmcli.scoring.field_sums` defines them.
        self._sums = np.zeros((field_count, target_count, width), np.float32)
        for field, features, vectors in self._iter_vector_batches():
            values = population.expected_values[features].astype(np.float32)
            self._sums[field] += np.tensordot(values, vectors, 1)
        entries_per_row = np.maximum(population.entries_per_row, 1, dtype=np.float32)
        self._centers = self._sums / entries_per_row[:, None, None]
        self._compute_covariances()
        if pair_term.gradient:
            basis = self._basis = self._fit_quadratic(pair_term.gradient)
            self._sums, self._centers = self._sums @ basis, self._centers @ basis
            self._compute_covariances()

    def compute_pair_effects(self, top: int) -> Effects:
        """Return the pair term's effects, before normalization, with `top` feature pairs."""
        if self._population.feature_fields is None:
            features, terms = self._select_candidates(0, 0, 0)
            effects = np.triu(self._pair_weights[0, 0] * terms * self._signs @ terms.T, 1)
            pairs = _find_strongest_pairs(effects, features, features, self._population, top)
            return Effects(self._compute_main_effects(), None, pairs)
        field_count, _, width, _ = self._covariances.shape
        covariances = np.broadcast_to(self._covariances, (field_count, field_count, width, width))
        variances = np.einsum(
            "fgkl,gfkl,kl->fg", covariances, covariances, np.outer(self._signs, self._signs)
        )
        strengths = np.sqrt(np.maximum(variances, 0) * (1 - np.eye(field_count)))
        strengths *= abs(self._pair_weights)
        return Effects(self._compute_main_effects(), strengths, self._find_pairs(strengths, top))

    def _compute_main_effects(self) -> np.ndarray:
        """Return each feature's pair terms with the rest of the mean row."""
        population, sums, target_count = self._population, self._sums, self._sums.shape[1]
        main = np.zeros(len(population.frequencies))
        for field, features, vectors in self._iter_vector_batches():
            weights, target = self._pair_weights[field], field % target_count
            partners = sums[:, field].copy() if target_count > 1 else np.tensordot(weights, sums, 1)
            if population.feature_fields is None:  # a feature does not pair with itself
                values = population.expected_values[features, None, None]
                partners = partners - weights[0] * values * vectors
            else:
                partners[target] -= weights[field] * self._centers[field, target]
            main[features] = np.einsum("...gk,...gk->...", vectors, partners * self._signs)
        return main

    def _read_vectors(self, features: np.ndarray, targets: slice = slice(None)) -> np.ndarray:
        """Return the vectors of `features` for the target fields, as [features, targets, width]."""
        tensors = [replace(tensor, offsets=tensor.offsets[targets]) for tensor in self._tensors]
        vectors = np.concatenate(
            [tensor.read_rows(self._weights, features) for tensor in tensors], axis=2
        )
        return vectors if self._basis is None else (vectors[:, 0] @ self._basis)[:, None]

    def _iter_vector_batches(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        for field, field_features in enumerate(self._population.features_by_field):
            for features in self._tensors[0].split_rows(field_features):
                yield field, features, self._read_vectors(features)

    def _compute_covariances(self) -> None:
        """Compute each field's vector covariance, and the largest contribution of one feature."""
        population, centers = self._population, self._centers
        absent_fractions = np.maximum(1 - population.entries_per_row, 0, dtype=np.float32)
        self._covariances = (
            absent_fractions[:, None, None, None] * centers[..., None] * centers[..., None, :]
        )
        self._peaks = np.zeros(centers.shape[:2])
        for field, features, vectors in self._iter_vector_batches():
            terms = population.compute_deviations(features, vectors, centers[field])
            terms *= np.sqrt(population.frequencies[features, None, None], dtype=np.float32)
            self._covariances[field] += terms.transpose(1, 2, 0) @ terms.transpose(1, 0, 2)
            lengths = np.sqrt(np.einsum("ngk,ngk->gn", terms, terms).max(axis=1))
            self._peaks[field] = np.maximum(self._peaks[field], lengths)

    def _fit_quadratic(self, gradient: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Fit the score with a quadratic in the sum of a row's vectors, which makes it an FM.

        Set `linear`, and return the basis in which the Hessian is diagonal.
        """
        scale = math.sqrt(self._population.norm)
        mean = scale * self._sums.sum(axis=(0, 1))
        covariance = scale**2 * self._covariances.sum(axis=(0, 1), dtype=float)
        random = np.random.default_rng(0)
        perturbations = random.multivariate_normal(0 * mean, covariance, 4096, check_valid="ignore")
        perturbations = np.concatenate([perturbations, -perturbations])
        gradients = gradient(mean + perturbations)
        hessian = np.linalg.lstsq(perturbations, gradients, rcond=1e-3)[0]
        hessian = (hessian + hessian.T) / 2
        gradient_at_zero = gradients.mean(axis=0) - hessian @ mean
        for _, features, vectors in self._iter_vector_batches():
            self.linear[features] = scale * vectors[:, 0] @ gradient_at_zero
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        self._signs = np.sign(eigenvalues).astype(np.float32)
        return (eigenvectors * np.sqrt(np.abs(eigenvalues))).astype(np.float32)

    def _find_pairs(self, strengths: np.ndarray, top: int) -> list[FeaturePair]:
        """Return the `top` strongest pairs, skipping fields and features whose bound is too low."""
        peaks = self._peaks * abs(self._pair_weights)
        bounds = np.triu(np.minimum(strengths, peaks * self._peaks.T)).ravel()
        best_pairs: list[FeaturePair] = []
        for flat_index in find_top_indices(bounds, len(bounds)):
            field, other_field = divmod(flat_index, len(strengths))
            threshold = best_pairs[-1].strength if len(best_pairs) == top else 0
            if bounds[flat_index] <= threshold:
                break
            rows, left = self._select_candidates(
                field, other_field, threshold / peaks[other_field, field]
            )
            columns, right = self._select_candidates(
                other_field, field, threshold / peaks[field, other_field]
            )
            effects = self._pair_weights[field, other_field] * left * self._signs @ right.T
            best_pairs += _find_strongest_pairs(effects, rows, columns, self._population, top)
            best_pairs = sorted(best_pairs, reverse=True)[:top]
        return best_pairs

    def _select_candidates(
        self, field: int, target_field: int, threshold: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the features whose weighted vector norm reaches `threshold`, and their vectors."""
        population, target = self._population, target_field % self._peaks.shape[1]
        features = population.features_by_field[field]
        vectors = self._read_vectors(features, slice(target, target + 1))[:, 0]
        terms = population.compute_deviations(features, vectors, self._centers[field, target])
        lengths = np.sqrt(population.frequencies[features] * np.einsum("nk,nk->n", terms, terms))
        selected = find_top_indices(lengths * (lengths >= threshold), _MAX_CANDIDATES)
        return features[selected], terms[selected]


def _compute_hashed_effects(
    model: TrainedModel, pair_term: HashedPairs, population: Population, top: int
) -> Effects:
    """Return the effects of hashed pairs, before normalization, with `top` feature pairs."""
    frequencies, feature_fields = population.frequencies, population.feature_fields
    features = find_top_indices(frequencies, MAX_HASHED_FEATURES)
    terms = pair_term.get_weights(model.weights, features[:, None], features)
    fields = features if feature_fields is None else feature_fields[features]
    terms[fields[:, None] == fields] = 0
    main = np.zeros(len(frequencies))
    main[features] = terms @ population.expected_values[features].astype(np.float32)
    if feature_fields is None:
        terms = population.compute_deviations(
            features, population.compute_deviations(features, terms, 0).T, 0
        )
        pairs = _find_strongest_pairs(np.triu(terms, 1), features, features, population, top)
        return Effects(main, None, pairs)

    # An extra zero-weight row per field represents its remaining features and its absence.
    is_in_field = np.arange(population.field_count)[:, None] == fields
    entries_per_row = np.maximum(population.entries_per_row, 1)
    averaging = (
        is_in_field * population.expected_values[features] / entries_per_row[:, None]
    ).astype(np.float32)
    for _ in range(2):
        centers = averaging @ terms
        terms = np.vstack(
            [population.compute_deviations(features, terms, centers[fields]), -centers]
        ).T
    masses = is_in_field * frequencies[features]
    masses = np.hstack([masses, np.diag(entries_per_row - masses.sum(axis=1))]).astype(np.float32)
    strengths = np.sqrt(np.maximum(masses @ np.square(terms) @ masses.T, 0), dtype=float)
    pair_effects = np.triu(terms[: len(features), : len(features)], 1)
    return Effects(
        main, strengths, _find_strongest_pairs(pair_effects, features, features, population, top)
    )
