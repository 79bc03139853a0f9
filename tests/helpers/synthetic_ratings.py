"""Generated ratings of any size, with skewed activity and popularity."""

import numpy as np
import pandas as pd


def generate_ratings(rating_count, user_count, item_count, seed=0, user_id_offset=0):
    """Return `rating_count` distinct `(user_id, item_id, rating)` rows, shuffled.

    User activity is log-normal, and item popularity follows Zipf's law and does not depend on `seed`.
    """
    generator = np.random.default_rng(seed)
    activity = generator.lognormal(0, 1, user_count)
    popularity = np.random.default_rng(0).permutation(1 / (np.arange(item_count) + 20.0))
    pair_codes = np.empty(0, np.int64)
    while len(pair_codes) < rating_count:
        draw_count = int((rating_count - len(pair_codes)) * 1.4) + 1000
        users = np.repeat(np.arange(user_count), generator.multinomial(draw_count, activity / activity.sum()))
        items = generator.choice(item_count, draw_count, p=popularity / popularity.sum())
        pair_codes = pd.unique(np.concatenate([pair_codes, users * item_count + items]))
    users, items = np.divmod(generator.permutation(pair_codes)[:rating_count], item_count)
    preference = np.sin(users * 0.7) * np.cos(items * 1.3) + 0.5 * np.sin(items * 0.1)
    ratings = np.clip(np.rint(3.5 + preference + generator.normal(0, 0.7, rating_count)), 1, 5)
    return pd.DataFrame({"user_id": users + user_id_offset + 1, "item_id": items + 1, "rating": ratings})
