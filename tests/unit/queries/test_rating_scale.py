"""Which ratings count as positive: inferred scales, counts and outliers."""

import pandas as pd
import pytest

from cfsql import Model
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import parse_ratings
from tests.helpers.stores import build_database, get_rows, read_table

UNTUNED_TOP = Model.preset("top", auto=False)


def get_item_sources(recommendations):
    return get_rows(recommendations, "item_id", "source")


@pytest.mark.parametrize("engine", ["sql", "kernel"])
@pytest.mark.slow
def test_play_counts_are_all_positive(engine):
    counts = "a: x=40; b: x=30 y=25; c: x=12 y=50; d: z=9000; e: z=3; f: z=2"
    with build_database(counts, "top", engine=engine) as db:
        assert get_item_sources(db.recommend("a", 1, "m")) == [("y", "neighbors")]
        assert "look like counts" in str(db.status())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("histogram", "min_positive"),
    [
        ({1: 6, 2: 11, 3: 27, 4: 34, 5: 21}, 3),
        ({1: 6, 2: 11, 3: 27, 4: 34, 5: 21, 10: 1}, 3),
        ({-999: 1, 1: 6, 2: 11, 3: 27, 4: 34, 5: 21, 50: 1}, 3),
        ({1: 25, 2: 35, 3: 25, 4: 10, 5: 5}, 3),
        ({1: 80, 5: 20}, 5),
        ({4: 50, 5: 50}, 4),
        ({3: 10, 4: 50, 5: 50}, 3),
        ({8: 30, 9: 30, 10: 30}, 8),
        ({0.8: 30, 0.9: 30, 1: 30}, 0.8),
        ({1: 90}, 1),
        ({1: 90, 50: 1}, 1),
        ({0: 80, 1: 20}, 1),
        ({-1: 30, 1: 70}, 1),
        ({-10: 20, -3: 20, 2: 30, 10: 30}, 2),
        ({10: 10, 40: 20, 70: 40, 95: 30}, 70),
        ({1: 200, 2: 60, 3: 14, 4: 22, 5: 24}, 1),
        ({1: 60, 2: 24, 3: 10, 4: 4, 5: 2}, 1),
        ({0: 20, 1: 50, 2: 20, 3: 10, 7: 5, 40: 3, 300: 2}, 1),
        ({-2: 3, 1: 30, 6: 30, 12: 30, 48: 9}, 1),
        ({0.1: 30, 2.5: 30, 40: 30, 1200: 9}, 0.1),
    ],
)
def test_positive_threshold_is_inferred_from_histogram(histogram, min_positive):
    # `histogram` is {rating: row count}. Each distinct rating has a separate item.
    values = [value for value, count in histogram.items() for _ in range(count)]
    ratings = pd.DataFrame({"user": range(len(values)), "item": [f"i{value}" for value in values], "rating": values})
    with build_database(ratings, UNTUNED_TOP) as db:
        popular_items = set(db.recommend("unknown", 20, "m").item_id)
    assert popular_items == {f"i{value}" for value in histogram if value >= min_positive}


@pytest.mark.slow
def test_outlier_rating_changes_no_list_and_is_reported(data):
    with build_database(data / "ml-100k" / "u.data", UNTUNED_TOP) as db:
        expected = read_table(db, "cf_m_recommendations")
        assert db.status().models[0].notes == []
        db.sql("UPDATE cf_ratings SET rating = 10 WHERE user_id = 1 AND item_id = 1")
        assert "the rating 10 by user 1 of item 1 is outside 1 to 5" in str(db.refresh("m", engine="sql"))
        assert_frames_close(read_table(db, "cf_m_recommendations"), expected)
        assert db.evaluate("m").metric_spec.relevant == 4


def test_outlier_rating_does_not_widen_prediction_range():
    with build_database("a: x=5 y=4 z=50; b: x=5 y=4; c: x=2 y=3 w=3; d: x=4 w=5", "user_cosine") as db:
        assert db.predict("b", "z", model="m") == 5
        assert "the rating 50 by user 'a' of item 'z'" in db.status().models[0].notes[0]


@pytest.mark.parametrize("engine", ["sql", "kernel"])
def test_negative_rating_adds_no_similarity_or_popularity(engine):
    ratings = "a: x=5; b: x=5 bad=1 good=5; c: x=5 bad=1 good=5; d: x=5 bad=1; e: good=1"
    with build_database(ratings, "top", engine=engine) as db:
        assert get_item_sources(db.recommend("a", model="m")) == [("good", "neighbors")]
        assert get_item_sources(db.recommend("unknown", model="m")) == [("x", "popular"), ("good", "popular")]
        assert get_rows(db.similar_items("x", model="m"), "neighbor_id", "overlap") == [("good", 2)]
        assert get_item_sources(db.sql("FROM cf_m_recommendations WHERE user_id = 'e'")) == [("x", "popular")]


def test_negative_rating_contributes_to_no_score():
    with build_database("a: x=1 w=5; b: x=5 y=5; c: w=4 z=4", "top", scale=(1, 5)) as db:
        assert get_item_sources(db.recommend("a", model="m")) == [("z", "neighbors"), ("y", "popular")]


def test_declared_scale_changes_positive_threshold():
    with build_database("a: x=5; b: x=5 y=4 z=5", UNTUNED_TOP) as db:
        db.load_ratings(parse_ratings("a: x=5"), scale=(4, 5))
        assert db.refresh("m")["m"].status == "built"
        assert get_item_sources(db.recommend("a", model="m")) == [("z", "neighbors")]
