"""Keeps a rollout's observations to the exact relations that hold among the log's columns.

Shares add up to 1, a power is a voltage times a current, and the squares of a sine and a cosine add
up to 1. A model's small errors add up until they break such a relation. The policy is then shown
what no plant can show, and all members of the ensemble may go wrong alike.
"""

import torch

# In standard deviations. The logged observations must lie this close to a relation.
TOLERANCE = 1e-3
# A column with fewer values is a flag or a mode. Those would pass for relations.
LEAST_VALUES = 50
MOST_COLUMNS = 24  # since the work grows with the fourth power of their number
MOST_ROWS = 5000
ROWS_FOR_A_TERM = 10
RIDGE = 1e-9


class Relations:
    """The polynomials of up to second degree that are 0 for every logged observation."""

    def __init__(self, observations: torch.Tensor, is_modelled: torch.Tensor) -> None:
        """Find them among the modelled columns of standardised observations, [rows, columns]."""
        observations = observations[:: len(observations) // MOST_ROWS + 1]
        has_many_values = [len(column.unique()) >= LEAST_VALUES for column in observations.T]
        self._columns = (is_modelled & torch.tensor(has_many_values)).nonzero()[:, 0]
        size = len(self._columns)
        terms = (size + 1) * (size + 2) // 2
        # Each relation is a symmetric matrix M, for which [1, x] M [1, x] is 0.
        self._matrices = torch.zeros(0, size + 1, size + 1)
        if 2 <= size <= MOST_COLUMNS and len(observations) >= ROWS_FOR_A_TERM * terms:
            self._matrices = _find_relations(observations[:, self._columns].double()).float()

    def restore(self, observations: torch.Tensor) -> torch.Tensor:
        """Move observations to about the nearest that keep the relations, by one Newton step."""
        if len(self._matrices) == 0:
            return observations
        points = _with_ones(observations[:, self._columns])
        products = torch.einsum("kij,nj->nki", self._matrices, points)
        breaches = products @ points[:, :, None]  # [rows, relations, 1]
        slopes = 2 * products[:, :, 1:]  # [rows, relations, columns]
        # Relations may repeat each other, so weak directions are left alone.
        moves = torch.linalg.pinv(slopes, atol=0.1) @ breaches
        return observations.index_add(1, self._columns, -moves[:, :, 0])


def _find_relations(values: torch.Tensor) -> torch.Tensor:
    """Return the relations' matrices, [relations, columns + 1, columns + 1], by Taubin's method.

    A polynomial's size over the size of its slope is about the distance to where it is 0. The
    polynomials with the least such distance are the solutions of a generalised eigenproblem.
    """
    points = _with_ones(values)
    size = points.shape[1]
    # A term is the product of two entries of a point. The constant one is set at the end.
    firsts, seconds = torch.triu_indices(size, size)[:, 1:]
    terms = points[:, firsts] * points[:, seconds]
    basis = torch.zeros(len(firsts), size, size, dtype=values.dtype)
    basis[torch.arange(len(firsts)), firsts, seconds] = 0.5
    basis = basis + basis.mT

    moments = points.T @ points / len(points)
    slopes = 2 * basis[:, 1:]  # times a point, this gives a term's slope there
    slope_products = (slopes @ moments).flatten(1) @ slopes.flatten(1).T
    whitening = torch.linalg.cholesky(slope_products + RIDGE * torch.eye(len(firsts))).inverse()
    squared_distances, vectors = torch.linalg.eigh(whitening @ terms.T.cov() @ whitening.T)
    coefficients = vectors[:, squared_distances < TOLERANCE**2].T @ whitening

    matrices = torch.einsum("kt,tij->kij", coefficients, basis)
    matrices[:, 0, 0] = -coefficients @ terms.mean(0)
    return matrices


def _with_ones(values: torch.Tensor) -> torch.Tensor:
    return torch.cat([torch.ones_like(values[:, :1]), values], 1)
