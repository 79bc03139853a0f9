"""The models and catalog of the stores in tests/unit/serving/conftest.py."""

import pandas as pd

from cfsql import Model

LIST_COLUMNS = ["user_id", "rank", "item_id", "score", "source"]
ITEMS = range(101, 127)  # item 126 has no rating
CATALOG = pd.DataFrame(
    {
        "item_id": ITEMS,
        "title": [f"Film {item}" for item in ITEMS],
        "stock": [item % 3 for item in ITEMS],
        "kind": ["a", "b'c"] * 13,
    }
)
MODELS = {
    "bought": Model.preset("also_bought", store=20, min_rating="middle"),
    "stars": Model.preset("stars"),
    "classic": Model.preset("user_pearson", k=4),
    "zscore": Model.preset("knn_with_zscore", k=3, by="item", min_k=2),
    "blend": Model.preset("pearsonR", max_p=0.5),
    "baseline": Model.preset("knn_baseline", similarity="residual_cosine", keep=8),
    "recent": Model.preset("walk", recency=0.5, because=True, where="stock > 0", store=20),
    "popular": Model.preset("popular"),
}
