"""Running an algorithm of the Surprise library on DataFrames."""

import numpy as np
import surprise


def predict_with_surprise(algorithm, train, pairs, scale):
    """Fit `algorithm` on the ratings in `train`, and return a prediction for each row of `pairs`."""
    reader = surprise.Reader(rating_scale=scale)
    dataset = surprise.Dataset.load_from_df(train[["user_id", "item_id", "rating"]], reader)
    algorithm.fit(dataset.build_full_trainset())
    id_pairs = zip(pairs.user_id, pairs.item_id, strict=True)
    return np.array([algorithm.predict(user_id, item_id).est for user_id, item_id in id_pairs])
