"""What tuning chooses, and when a refresh tunes again."""

import pytest

from cfsql import ConfigError, Model
from cfsql.evaluation import tuning, tuning_data
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_ratings
from tests.helpers.evaluation import CATALOG, PURCHASES, RATINGS, load_database, parse_rows
from tests.helpers.stores import read_table, rebuild_model


@pytest.fixture
def few_trials(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_TRIALS", 6)


def refresh_top(db):
    """Refresh `top`, and return the reason for its settings, or None if it was not tuned."""
    return db.refresh("top")["top"].tuned


def get_user_count(result):
    """Return N from a reason that ends in "for N users"."""
    *_, user_count, _ = result.reason.split()
    return int(user_count)


@pytest.mark.slow
def test_top_is_tuned_again_only_after_most_pairs_change():
    with load_database(RATINGS) as db:
        reason = refresh_top(db)
        assert "best-sellers" in reason
        assert db.status().models[1].tuned == reason
        db.rate(1, 150, 5)
        db.define("top", Model.preset("top", store=5))
        assert refresh_top(db) is None
        db.sql("UPDATE cf_ratings SET user_id = user_id + 1000")
        assert refresh_top(db).startswith("chose")
    with load_database(RATINGS.sample(frac=1, random_state=0)) as shuffled_db:
        assert shuffled_db.tune(save=False).reason == reason


@pytest.mark.slow
def test_small_data_is_not_tuned_until_it_grows():
    with load_database(RATINGS[RATINGS.user_id < 30]) as db:
        assert refresh_top(db).startswith("not tuned")
        assert not db.refresh("top").changed
        rebuild_model(db, Model.preset("top", auto=False))
        assert_frames_close(read_table(db, "cf_top_neighbors"), read_table(db, "cf_m_neighbors"))
        db.load_ratings(RATINGS)
        assert refresh_top(db).startswith("chose")


@pytest.mark.slow
def test_tuning_samples_large_data_and_omits_ease_for_spark(few_trials, monkeypatch):
    with load_database(RATINGS.drop(columns="rated_at")) as db:
        full_result = db.tune(save=False)
        monkeypatch.setattr(tuning_data, "MAX_SAMPLE_ROWS", len(RATINGS) * 0.75)
        sampled_result = db.tune(save=False, engine="spark")
    assert "ease" in " ".join(full_result.trials.settings)
    assert "ease" not in " ".join(sampled_result.trials.settings)
    assert get_user_count(sampled_result) < 0.85 * get_user_count(full_result)


@pytest.mark.slow
def test_tuning_a_rating_model_saves_the_lowest_rmse(few_trials):
    with load_database(RATINGS) as db:
        db.define("m", Model.preset("stars", k=1, exclude=[101]))
        result = db.tune("m", split="random")
        assert result.trials.rmse.is_monotonic_increasing
        assert result.best.k > 1
        assert result.best.exclude == ("101",)
        assert db.models()["m"] == result.best
        assert db.evaluate("m", split="random")["rmse"] == pytest.approx(result.trials.rmse[0])


@pytest.mark.slow
def test_refresh_keeps_the_best_of_explicit_candidates():
    with load_database(RATINGS) as db:
        assert db.tune(candidates=[Model.preset("popular"), Model.preset("bm25")]).best.similarity == "bm25"
        assert refresh_top(db) is None


@pytest.mark.slow
def test_stars_is_tuned_by_rmse(few_trials):
    with load_database(make_ratings(users=260, items=50, density=0.3).drop(columns="rated_at")) as db:
        assert "RMSE" in db.refresh("stars")["stars"].tuned


def test_a_scoring_setting_turns_off_tuning_for_stars():
    assert Model.preset("stars", store=5).auto
    assert not Model.preset("stars", k=40).auto
    with pytest.raises(ConfigError, match="k=40 would be overruled"):
        Model.preset("stars", k=40, auto=True)


@pytest.mark.slow
@pytest.mark.parametrize("future_row", ["", "; f old 2099"])
def test_untuned_top_recommends_recent_items_to_an_unknown_user(future_row):
    with load_database(parse_rows(f"a old 2015; b old 2015; c old 2015; d new 2024; e new 2024{future_row}")) as db:
        assert "selling now" in refresh_top(db)
        assert list(db.recommend("unknown").item_id) == ["new", "old"]
        rebuild_model(db, Model.preset("popular", window=0.4))
        assert list(db.recommend_for([], model="m").item_id) == ["new", "old"]
        rebuild_model(db, "popular")
        assert list(db.recommend_for([], model="m").item_id) == ["old", "new"]


@pytest.mark.slow
def test_top_is_tuned_again_for_catalog_text_and_not_for_a_few_days_of_rows():
    with load_database(PURCHASES[PURCHASES.time < "2024-02-05"]) as db:
        db.define("top", Model.preset("top", exclude=[55]))
        assert "words" not in refresh_top(db)
        db.load_items(CATALOG)
        assert refresh_top(db).startswith("chose a mix")
        earlier_items = db.recommend("unknown").item_id

        db.load_ratings(PURCHASES)
        assert refresh_top(db) is None
        later_items = db.recommend("unknown").item_id
        assert 55 not in set(db.recommend().item_id)
    trending_items = PURCHASES[PURCHASES.time >= "2024-02-07"].item_id.value_counts().index[:10]
    assert later_items.isin(trending_items).sum() > earlier_items.isin(trending_items).sum()


@pytest.mark.slow
def test_baskets_use_neighbors_when_all_test_users_are_new():
    first_times = PURCHASES.groupby("user_id").time.transform("min")
    with load_database(PURCHASES.assign(time=first_times)) as db:
        assert "shared buyers, then on what is selling now" in refresh_top(db)
        assert set(db.recommend_for([20], 2).item_id) == {13, 27}
