"""Small generated data sets."""

import io

import numpy as np
import pandas as pd


def parse_ratings(text):
    """Parse `a: x=5 y=3; b: x` into user_id, item_id and, if `text` has any rating, rating."""
    rows = []
    for line in text.split(";"):
        user, cells = line.split(":")
        for cell in cells.split():
            item, _, rating = cell.partition("=")
            rows.append((user.strip(), item, float(rating or "nan")))
    frame = pd.DataFrame(rows, columns=["user_id", "item_id", "rating"])
    if "=" in text:
        return frame
    return frame[["user_id", "item_id"]]


def make_csv(*lines):
    return io.StringIO("\n".join(lines))


def _draw_days(random, count):
    """Draw `count` timestamps from 20 consecutive days."""
    return pd.to_datetime(1_700_000_000 + 86400 * random.integers(0, 20, count), unit="s")


def make_ratings(seed=0, users=30, items=25, density=0.35, integer=False):
    """Generate user_id (from 1), item_id (from 101), rating (1 to 5) and rated_at from two latent factors.

    Ratings have no ties unless `integer` is set.
    """
    random = np.random.default_rng(seed)
    affinity = random.normal(size=(users, 2)) @ random.normal(size=(2, items))
    probability = density * 2 / (1 + np.exp(-2 * affinity)) * np.linspace(1.4, 0.6, items)
    user_indices, item_indices = np.nonzero(random.random((users, items)) < probability)
    noise = random.normal(-0.5, 0.7, len(user_indices))
    ratings = 3 + 2 * np.tanh((affinity[user_indices, item_indices] + noise) / 2)
    if integer:
        ratings = ratings.round()
    return pd.DataFrame(
        {
            "user_id": user_indices + 1,
            "item_id": item_indices + 101,
            "rating": ratings,
            "rated_at": _draw_days(random, len(ratings)),
        }
    )


def make_order_lines(seed=0, users=30, items=25, size=500):
    """Generate `size` event rows with repeat purchases, returns, views, carts and guest orders."""
    random = np.random.default_rng(seed)
    pairs = make_ratings(seed, users, items)[["user_id", "item_id"]]
    frame = pairs.sample(size, replace=True, random_state=seed).reset_index(drop=True)
    frame["time"] = _draw_days(random, size)
    frame["order_id"] = frame.groupby(["user_id", "time"]).ngroup()
    frame["event"] = random.choice(["purchase", "purchase", "view", "Add to cart", "wishlist", "remove", "other"], size)
    frame["quantity"] = random.choice([1, 1, 2, 12, -1], size)
    is_guest = frame.order_id % 9 == 0
    return frame.assign(user_id=frame.user_id.astype("Int64").mask(is_guest))


def make_seasonal_purchases(seed=0, users=400, items=60, days=40):
    """Return purchases and a catalog of titles.

    The popular item ids rise with the date, and 60% of purchases of item i are followed by item i + 7.
    """
    random = np.random.default_rng(seed)
    start = pd.Timestamp("2024-01-01")
    rows = set()
    for user in range(users):
        day = random.integers(-8, days)
        item = None
        for _ in range(6):
            seasonal_item = int(day * items / days + random.normal(0, 4))
            is_seasonal = item is None or random.random() < 0.4
            item = (seasonal_item if is_seasonal else item + 7) % items
            rows.add((user, item, start + pd.Timedelta(days=day, minutes=user)))
            day += random.integers(1, 4)
    purchases = pd.DataFrame(sorted(rows), columns=["user_id", "item_id", "time"])
    purchases = purchases[purchases.time.between(start, start + pd.Timedelta(days=days))]
    titles = [f"kind{item % 9} thing{item}" for item in range(items)]
    return purchases, pd.DataFrame({"item_id": range(items), "title": titles})
