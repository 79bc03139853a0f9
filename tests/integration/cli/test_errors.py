"""Exit codes and error messages."""

import pytest

from cfsql.cli.messages import replace_keywords_with_flags


@pytest.mark.parametrize(
    ("command_line", "exit_code", "message"),
    [
        ("recommend missing.duckdb 1", 7, "no database at"),
        ("refresh missing.duckdb", 7, "no database at"),
        ("load new.duckdb missing.csv", 4, "missing.csv"),
        ("load r.csv s.duckdb", 7, "data file"),
        ("load s.duckdb", 3, "nothing to load"),
        ("recommend", 2, "Missing argument"),
    ],
)
def test_failed_command_creates_no_file(run, tmp_path, command_line, exit_code, message):
    assert message in run(command_line, exit_code)
    assert not list(tmp_path.iterdir())


def test_each_error_class_has_an_exit_code(run_in_shop):
    assert "Did you mean 'k'" in run_in_shop("define s.duckdb mine --set kk=3", 3)
    assert "Parser Error" in run_in_shop("sql s.duckdb 'SELEC 1'", 11)
    run_in_shop("define s.duckdb unbuilt --preset bm25")
    assert "refresh" in run_in_shop("recommend s.duckdb 1 -m unbuilt", 6)


def test_negative_number_is_an_argument(run_in_shop):
    assert "outside the scale" in run_in_shop("rate s.duckdb 1 101 -1", 4)


def test_load_error_names_flags(run_in_shop, tmp_path):
    (tmp_path / "ambiguous.csv").write_text("0,1,2\n5,101,3\n")
    message = run_in_shop("load s.duckdb ambiguous.csv", 4)
    assert "--no-header, or --header with --user, --item and --rating." in message


def test_keywords_become_flags_except_in_quoted_sql():
    message = """user='x' in where="a and item='y'" fails. Give metric='ndcg' or history=, or run with force."""
    expected = """--user 'x' in where="a and item='y'" fails. Give --metric 'ndcg' or --history, or run with --force."""
    assert replace_keywords_with_flags(message, is_load_message=False) == expected
