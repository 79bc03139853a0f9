"""`where`, `allow` and `exclude`, as call options and as model settings."""

import pytest

from cfsql import ConfigError, Model
from tests.helpers.assertions import assert_frames_close
from tests.helpers.serving_models import CATALOG, LIST_COLUMNS, MODELS
from tests.helpers.stores import get_rows, read_table, rebuild_model


def test_filters_preserve_order_and_length(reader):
    unfiltered = reader.recommend(2, 100, "bought")
    for options, is_match in [
        ({"where": "stock > 0 -- a comment"}, unfiltered.stock > 0),
        ({"where": {"kind": "b'c", "stock": [0, 1]}}, (unfiltered.kind == "b'c") & (unfiltered.stock < 2)),
        ({"allow": [*range(110, 127), "guest"]}, unfiltered.item_id >= 110),
        (
            {"exclude": [unfiltered.item_id[0], "guest"], "where": "stock <> 1"},
            (unfiltered["rank"] > 1) & (unfiltered.stock != 1),
        ),
    ]:
        expected = list(unfiltered.item_id[is_match].head(3))
        assert len(expected) == 3
        assert list(reader.recommend(2, 3, "bought", **options).item_id) == expected
        assert get_rows(reader.recommend([2], 3, "bought", **options), "rank", "item_id") == list(
            enumerate(expected, 1)
        )

    in_stock = "(SELECT list(item_id) FROM cf_items WHERE stock > 0)"
    from_macro = reader.sql(f"FROM cf_bought_recommend_among(2, {in_stock}, n := 3)")
    assert list(from_macro.item_id) == list(unfiltered.item_id[unfiltered.stock > 0].head(3))
    assert list(reader.recommend(2, model="bought", allow=[]).columns) == list(unfiltered.columns)


@pytest.mark.parametrize("engine", ["sql", "kernel"])
@pytest.mark.slow
def test_model_filters_apply_to_stored_lists_and_macros(writer, engine):
    filters = {"where": "stock > 0", "allow": range(101, 120), "exclude": [101], "repeats": True}
    expected = writer.recommend(n=20, model="m", **filters)
    assert set(expected.groupby("user_id").size()) == {12}
    rebuild_model(writer, MODELS["bought"].replace(**filters), engine)
    assert_frames_close(read_table(writer, "cf_m_recommendations"), expected[LIST_COLUMNS])
    assert_frames_close(writer.sql("FROM cf_m_recommend(1, n := 20)"), expected[expected.user_id == 1])


@pytest.mark.parametrize(
    "where",
    ["nothing > 0", "stock >", "true); DROP TABLE cf_ratings; SELECT (1", "item_id IN (FROM cf_ratings)", {"no": 1}, 3],
)
def test_invalid_condition_is_rejected(writer, where):
    with pytest.raises(ConfigError):
        writer.recommend(1, model="m", where=where)
    assert not read_table(writer, "cf_ratings").empty


def test_model_condition_is_not_captured_by_macro_parameter(writer):
    writer.load_items(CATALOG.assign(n=CATALOG.stock, exclude="n"))
    rebuild_model(writer, Model.preset("also_bought", where="N > 0 AND cf_items.n > 0 AND \"exclude\" = 'n' -- n's"))
    assert writer.recommend(1, model="m").stock.min() == 1
