"""Every similarity, as one record of its settings, sums and formula. A new one needs only this file.

Two ids x and z are compared over the y that they share. Each rating r gets a weight w, the weights of a pair are
summed, and the formula turns those sums into the similarity. A zero denominator gives NULL, which is no pair.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.fields import number_field
from cfsql.expressions import ONE, ZERO, Expr, safe_divide, zero_if_negligible

Columns: TypeAlias = "sa.ColumnCollection[str, Expr]"

# Every sum over a pair's shared y is sum(w_x^p * w_z^q). This is (p, q) for each.
SUMS = {"overlap": (0, 0), "sum_xz": (1, 1), "sum_xx": (2, 0), "sum_zz": (0, 2), "sum_x": (1, 0), "sum_z": (0, 1)}
_SQUARES = ("overlap", "sum_xz", "sum_xx", "sum_zz")


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """The settings that only some similarities have. `Model` inherits them."""

    max_p: float | None = number_field(None, 1e-12, 1)
    k1: float = number_field(1.2, 0)
    bm25_b: float = number_field(0.75, 0, 1)
    a: float = number_field(1, -5, 5)
    b: float = number_field(0.7, -5, 5)
    c: float = number_field(0.3, -5, 5)
    power: float = number_field(1, 0.01, 10)
    norm_damping: float = number_field(0, 0)
    l2: float = number_field(400, 1e-6)
    item_l2: float = number_field(0, 0)
    user_power: float = number_field(0, 0, 2)
    tilt: float = number_field(0, -1, 1)


class Rating(NamedTuple):
    """The inputs of a weight: the rating r, the statistics of its x, of its y and of all ratings, and the number of
    x with the mean of their totals.
    """

    r: Expr
    x: Columns
    y: Columns
    global_stats: Columns
    x_count: Expr
    mean_total: Expr


def get_raw_weight(rating: Rating, _: Parameters) -> Expr:
    return rating.r


def get_unit_weight(rating: Rating, _: Parameters) -> Expr:
    return ONE


def _get_centered_weight(rating: Rating, _: Parameters) -> Expr:
    """Return r - mu_x. Pearson's correlation is the same on this as on r, and loses fewer digits."""
    return zero_if_negligible(rating.r - rating.x.mean, func.abs(rating.r))


def _get_residual_weight(rating: Rating, _: Parameters) -> Expr:
    """Return r - (mu + b_x + b_y)"""
    r = rating.r
    mu = rating.global_stats.mean
    return zero_if_negligible(r - (mu + rating.x.bias + rating.y.bias), func.abs(r) + func.abs(mu))


def _get_idf(rating: Rating) -> Expr:
    return func.ln(rating.x_count) - func.ln(1 + rating.y.n_ratings)


def _get_bm25_weight(rating: Rating, parameters: Parameters) -> Expr:
    """Return idf_y r (K1 + 1) / (r + K1 (1 - B + B L_x / mean L))"""
    r = rating.r
    length = safe_divide(rating.x.total, rating.mean_total)
    saturated = safe_divide(
        r * (parameters.k1 + 1), r + parameters.k1 * (1 - parameters.bm25_b + parameters.bm25_b * length)
    )
    return func.coalesce(_get_idf(rating) * saturated, 0.0)


def _get_inverse_norms(w: Expr, parameters: Parameters) -> tuple[Expr, Expr]:
    """Return 1 / sqrt(sum w^2 + norm_damping) for both sides. The damping lowers an id with few ratings."""
    squares: Expr = func.sum(w * w)
    if parameters.norm_damping:
        squares = squares + parameters.norm_damping
    inverse_norm = safe_divide(ONE, func.sqrt(squares))
    return inverse_norm, inverse_norm


def _get_walk_factors(_: Expr, parameters: Parameters) -> tuple[Expr, Expr]:
    """Return n_x^-b and (n_z + norm_damping)^-c. The damping keeps rare items from filling a list."""
    damped_count: Expr = func.count()
    if parameters.norm_damping:
        damped_count = damped_count + parameters.norm_damping
    return func.power(func.count(), -parameters.b), func.power(damped_count, -parameters.c)


def _get_user_size_weight(rating: Rating, parameters: Parameters) -> Expr:
    return func.power(rating.y.n_ratings, -parameters.user_power / 2) if parameters.user_power else ONE


def _compute_overlap_cosine(sums: Columns, *_: object) -> Expr:
    return safe_divide(sums.sum_xz, func.sqrt(sums.sum_xx * sums.sum_zz))


def _compute_pearson(sums: Columns, *_: object) -> Expr:
    """Return the cosine over the shared y, after subtracting the means over those y."""
    n = sums.overlap
    squares_x = zero_if_negligible(sums.sum_xx - sums.sum_x * sums.sum_x / n, sums.sum_xx)
    squares_z = zero_if_negligible(sums.sum_zz - sums.sum_z * sums.sum_z / n, sums.sum_zz)
    r = safe_divide(sums.sum_xz - sums.sum_x * sums.sum_z / n, func.sqrt(squares_x * squares_z))
    # Two points always lie on a line. Rounding to -1 or 1 keeps floating-point error from breaking their ties.
    return sa.case((n == 2, func.round(r)), else_=r)


def _compute_msd(sums: Columns, *_: object) -> Expr:
    """Return 1 / (1 + sum (w_x - w_z)^2 / n)"""
    return 1 / (1 + func.greatest(sums.sum_xx + sums.sum_zz - 2 * sums.sum_xz, ZERO) / sums.overlap)


def _compute_jaccard(sums: Columns, x: Columns, z: Columns, _: Parameters) -> Expr:
    return sums.overlap / (x.n_ratings + z.n_ratings - sums.overlap)


@dataclass(frozen=True, kw_only=True, eq=False)
class Similarity:
    """A similarity. For the table kind "cooccurrence", exactly one of `factors` and `formula` defines its value."""

    weight: Callable[[Rating, Parameters], Expr]
    sums: tuple[str, ...] = ("overlap", "sum_xz")
    # Returns two aggregates over one id's weights, as_x and as_z. The similarity is (sum_xz as_x as_z)^power.
    factors: Callable[[Expr, Parameters], tuple[Expr, Expr]] | None = None
    # Takes the pair's sums, the `n_ratings` of x and of z, and the parameters.
    formula: Callable[[Columns, Columns, Columns, Parameters], Expr] | None = None
    # The class in `queries/neighbor_tables.py` that fills the neighbour table.
    table_kind: str = "cooccurrence"
    # The `Parameters` that it reads, each with the values that tuning tries, in that order. () is not tuned.
    settings: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    is_bounded: bool = True  # between -1 and 1
    reads_ratings: bool = True
    reads_biases: bool = False
    reads_counts: bool = False  # so that a negative rating is an error
    min_overlap: int = 1
    default_shrinkage: float = 0

    def __post_init__(self) -> None:
        if self.table_kind == "cooccurrence" and (self.factors is None) == (self.formula is None):
            raise TypeError("A similarity needs exactly one of factors and formula.")

    @property
    def is_solved(self) -> bool:
        """Whether the values come from a matrix inverse, which SQL cannot compute."""
        return self.table_kind == "ease"

    @property
    def counts_orders(self) -> bool:
        """Whether an item supports only itself, by the fraction of the user's orders that contain it."""
        return self.table_kind == "repeat_purchase"

    @property
    def has_constant_weight(self) -> bool:
        return self.weight is get_unit_weight


SIMILARITIES = {
    "cosine": Similarity(weight=get_raw_weight, factors=_get_inverse_norms),
    "centered_cosine": Similarity(weight=_get_centered_weight, factors=_get_inverse_norms),
    "residual_cosine": Similarity(
        weight=_get_residual_weight,
        factors=_get_inverse_norms,
        settings={"norm_damping": (), "power": ()},
        reads_biases=True,
    ),
    "overlap_cosine": Similarity(weight=get_raw_weight, sums=_SQUARES, formula=_compute_overlap_cosine),
    "pearson": Similarity(
        weight=_get_centered_weight, sums=tuple(SUMS), formula=_compute_pearson, settings={"max_p": ()}
    ),
    "pearson_baseline": Similarity(
        weight=_get_residual_weight,
        sums=_SQUARES,
        formula=_compute_overlap_cosine,
        reads_biases=True,
        min_overlap=2,
        default_shrinkage=100,
    ),
    "msd": Similarity(weight=get_raw_weight, sums=_SQUARES, formula=_compute_msd),
    "jaccard": Similarity(weight=get_unit_weight, sums=("overlap",), formula=_compute_jaccard, reads_ratings=False),
    "tfidf": Similarity(
        weight=lambda rating, _: func.sqrt(rating.r) * _get_idf(rating), factors=_get_inverse_norms, reads_counts=True
    ),
    "bm25": Similarity(
        weight=_get_bm25_weight,
        factors=lambda *_: (ONE, ONE),
        settings={"k1": (), "bm25_b": ()},
        is_bounded=False,
        reads_counts=True,
    ),
    "walk": Similarity(
        # Half of the exponent each, so that a product of two weights is n_y^-a.
        weight=lambda rating, parameters: func.power(rating.y.n_ratings, -parameters.a / 2),
        factors=_get_walk_factors,
        settings={
            "c": (0, 0.15, 0.3, 0.45, 0.6),
            "b": (0.1, 0.3, 0.5, 0.7, 1),
            "power": (0.5, 0.7, 1, 1.4),
            "a": (0, 0.5, 1, 1.3),
            "norm_damping": (),
        },
        is_bounded=False,
        reads_ratings=False,
    ),
    "ease": Similarity(
        weight=_get_user_size_weight,
        table_kind="ease",
        settings={
            "l2": (10, 40, 130, 400, 1000, 3000, 10000),
            "item_l2": (0, 0.6, 1.5, 4),
            "user_power": (),
            "tilt": (),
        },
        is_bounded=False,
        reads_ratings=False,
    ),
    "own": Similarity(weight=get_unit_weight, table_kind="repeat_purchase", reads_ratings=False),
}
_NO_SIMILARITY = Similarity(weight=get_unit_weight, sums=("overlap",), table_kind="none", reads_ratings=False)


def get_similarity(name: str | None) -> Similarity:
    """Return the record for the setting `similarity`, which may be None."""
    return _NO_SIMILARITY if name is None else SIMILARITIES[name]
