"""The HTML report, and comparisons of several models."""

from datetime import timedelta

import pytest

from cfsql import ConfigError, Model
from tests.helpers.evaluation import CATALOG, CUTOFF, PURCHASES, load_database


def test_report_is_self_contained_and_escapes_text(ratings_db, tmp_path):
    path = tmp_path / "report.html"
    result = ratings_db.evaluate(Model.preset("also_bought", exclude=["<script>alert(1)</script>"]), report=path)
    page = path.read_text()
    assert f"{result['ndcg']:.4f}" in page
    assert page.count("<svg") == 1
    assert page.count("<th>Recommended</th>") == 3
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "http" not in page


def test_report_path_must_be_html(ratings_db, tmp_path):
    with pytest.raises(ConfigError, match=r"\.html"):
        ratings_db.evaluate(report=tmp_path / "shop.duckdb")


@pytest.mark.slow
def test_comparison_has_each_model_and_window(tmp_path):
    models = {"walk": Model.preset("walk"), "popular": Model.preset("popular")}
    path = tmp_path / "report.html"
    with load_database(PURCHASES, CATALOG) as db:
        comparison = db.evaluate(models, cutoff=CUTOFF, horizon=timedelta(4), windows=2, report=path)
        first_window = db.evaluate(models["walk"], cutoff="2024-01-30", horizon="4 days")
    walk = comparison["walk"]
    assert [window.name for window in walk.windows] == ["2024-01-30 to 2024-02-03", "2024-02-03 to 2024-02-07"]
    assert walk.windows[0].model == pytest.approx(first_window["ndcg"])
    assert list(comparison.metrics.index[:2]) == list(models)
    assert comparison.metrics.ndcg_new["walk"] == comparison.metrics.ndcg_new["popular"]
    page = path.read_text()
    assert "2024-01-30 to 2024-02-03" in page
    assert walk.examples[0].history[0] in page


@pytest.mark.slow
def test_command_line_compares_models(run, tmp_path):
    with load_database(PURCHASES, path=tmp_path / "store.duckdb") as db:
        db.define("top", Model.preset("walk"))
        db.define("m", Model.preset("popular"))
    output = run(f"evaluate store.duckdb -m top -m m --cutoff {CUTOFF} --horizon 1w")
    assert "ndcg_known" in output
    assert "from 2024-02-03 to" in output


@pytest.mark.slow
def test_report_compares_models_only_within_their_job(tmp_path):
    models = {"walk": Model.preset("walk"), "rising": Model.preset("rising"), "popular": Model.preset("popular")}
    with load_database(PURCHASES) as db:
        comparison = db.evaluate(models, report=tmp_path / "report.html")
    top_table, trending_table, *_ = (tmp_path / "report.html").read_text().split("</table>")
    assert [name for name in models if f"<th>{name}</th>" in top_table] == ["walk", "popular"]
    assert "<th>rising</th>" in trending_table
    assert f"{comparison['rising'].measure('ndcg').baseline:.4f}" in trending_table
