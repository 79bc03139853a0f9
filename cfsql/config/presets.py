"""The named starting points of `Model.preset`, each as the settings that differ from `Model()`."""

from typing import Any

# The exponents of `trend` before tuning, and for data that is too small to tune on.
DEFAULT_TREND = (0.15, 0.25, 0.45, 0.15)

_TUTORIAL = {"by": "user", "negatives": "signed", "k": 20, "normalize": "mean"}
_SIGNIFICANT = {"by": "user", "similarity": "pearson", "k": 3, "normalize": "blend", "max_p": 0.1, "clip": False}
_SURPRISE = {"by": "user", "similarity": "msd", "k": 40, "baseline_rounds": 10}
_SUM = {"aggregate": "sum", "keep": 100}
_BINARY_SUM = _SUM | {"binary": True}
_LIKES = {"binary": True, "aggregate": "sum", "min_rating": "middle", "likes_only": True}
_AUTO = _LIKES | {"auto": True}

PRESETS: dict[str, dict[str, Any]] = {
    "user_pearson": {**_TUTORIAL, "similarity": "centered_cosine"},
    "user_cosine": _TUTORIAL,
    "item_cosine": {"negatives": "signed", "k": 20, "fallback": "middle"},
    "pearsonR": {**_SIGNIFICANT, "negatives": "strongest"},
    "pearsonR+": _SIGNIFICANT,
    "knn_basic": _SURPRISE,
    "knn_with_means": {**_SURPRISE, "normalize": "mean"},
    "knn_with_zscore": {**_SURPRISE, "normalize": "zscore"},
    "knn_baseline": {**_SURPRISE, "normalize": "baseline"},
    "stars": {
        "similarity": "residual_cosine",
        "k": 30,
        "normalize": "baseline",
        "keep": 300,
        "damping": 0.15,
        "auto": True,
    },
    "also_bought": _BINARY_SUM,
    "tfidf": {**_SUM, "similarity": "tfidf"},
    "bm25": {**_SUM, "similarity": "bm25"},
    "walk": {**_BINARY_SUM, "similarity": "walk"},
    "ease": {**_BINARY_SUM, "similarity": "ease", "negatives": "strongest", "keep": 300},
    "popular": {"similarity": None, "binary": True, "aggregate": "sum"},
    "top": {**_AUTO, "keep": 100, "skip_bulk_users": True, "store": 20},
    "trending": {**_AUTO, "shelf": "trending", "similarity": None, "trend": DEFAULT_TREND},
    "rising": {**_LIKES, "shelf": "trending", "similarity": None, "window": 0.1, "min_rise": 3},
    "together": {
        **_AUTO,
        "shelf": "together",
        "similarity": "walk",
        "by_order": True,
        "a": 0.7,
        "b": 0.6,
        "c": 0,
        "keep": 100,
        "fading": (0, 0, 1),  # so that a user's list follows their latest order
    },
    "again": {**_AUTO, "shelf": "again", "similarity": "own", "fading": (0.4, 0.6, 0), "repeats": True, "store": 20},
    "next": {
        **_AUTO,
        "shelf": "next",
        "similarity": "walk",
        "b": 0.4,
        "c": 0.8,
        "keep": 100,
        "skip_bulk_users": True,
        # A view is as much a step in a visit as a purchase is.
        "event_weights": dict.fromkeys(("purchase", "cart", "wishlist", "view", "click"), 1),
        "next_weight": 3,
        "self_weight": 7,
        "two_hop_weight": 2,
        "fading": (0, 0.6, 0.4),
        "ordered_baskets": True,
        "trend": DEFAULT_TREND,
        "lift": 1000,
        "lift_trend": (-0.1, -0.05, -0.35, 0.1),
        "repeats": True,
    },
}
