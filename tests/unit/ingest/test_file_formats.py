"""Every file format gives the rows of a clean CSV file, or an error that names the cause."""

import gzip
import io
import json
import sys
import zipfile
from datetime import datetime

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfsql.errors import DataError, LimitError
from cfsql.ingest.readers import delimited, documents, files
from tests.helpers.data import make_csv
from tests.helpers.loading import stage_rows

ROWS = [(1, "007", 4.5), (1, "Zoë", 3.0), (2, "007", 0.0)]

RECORDS = [dict(zip(("user", "item", "rating"), row, strict=True)) for row in ROWS]

CLEAN = "user,item,rating\n1,007,4.5\n1,Zoë,3\n2,007,0\n"

BODY = CLEAN.removeprefix("user,item,rating\n")

FORMS = {
    "clean": CLEAN,
    **{f"separator {separator!r}": CLEAN.replace(",", separator) for separator in (";", "\t", "|", " ", "::")},
    **{f"no header {separator!r}": BODY.replace(",", separator) for separator in (",", ";", "\t", "|", " ", "::")},
    "aligned": "  1   007  4.5\n  1   Zoë  3  \n  2   007  0\n",
    "gzip": gzip.compress(CLEAN.encode()),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": "user,item,rating\r\n1,007,4.5\n1,Zoë,3\r2,007,0",
    "title": "Ratings, March\n\n" + CLEAN,
    "padded title": "Ratings,,\n,,\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n \n"),
    "padded": CLEAN.replace(",", " , "),
    "quoted and padded": '"user","item","rating"\n"1" , "007" ,"4.5"\n"1","Zoë","3"\n2,"007",0\n',
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "decimal commas": "user;item;rating\n1;007;4,5\n1;Zoë;3,0\n2;007;0\n",
    "decimal commas, no header": "1;007;4,5\n1;Zoë;3,0\n2;007;0,0\n",
    "other names": 'Stars,Note,ISBN,Customer ID\n4.5,"a,\n""b""",007,1\n3,,Zoë,1\n0,5" disc,007,2\n',
    "index column": ",userId,movieId,rating\n0,1.0,007,4.5\n1,1.0,Zoë,3\n2,2.0,007,0\n",
    "header again": CLEAN + CLEAN,
    "json": json.dumps(RECORDS, indent=2),
    "json wrapped": json.dumps({"count": 3, "ratings": RECORDS}),
    "json arrays": json.dumps(ROWS),
    "json nested": json.dumps({"1": {"007": 4.5, "Zoë": 3}, "2": {"007": 0}}),
    "json lines": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_rows(shared_connection, write_file, form):
    assert stage_rows(shared_connection, write_file(FORMS[form], "it's [1].data")) == ROWS


def test_workbook_needs_sheet_only_if_several_have_data(shared_connection, tmp_path):
    book = openpyxl.Workbook()
    for row in [["Ratings"], [], [None, "user", "item", "rating"], *([None, *row] for row in ROWS)]:
        book.active.append(row)
    book.create_sheet("Empty")
    book.save(tmp_path / "book.xlsx")
    assert stage_rows(shared_connection, tmp_path / "book.xlsx") == ROWS
    book.create_sheet("Old").append([9, 9, 1, datetime(2024, 3, 4, 5, 6)])
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(DataError, match="sheet="):
        stage_rows(shared_connection, tmp_path / "book.xlsx")
    assert stage_rows(shared_connection, tmp_path / "book.xlsx", column_count=4, sheet="Old") == [
        (9, 9, 1, datetime(2024, 3, 4, 5, 6))
    ]


def test_standard_input_and_streams_are_read(shared_connection, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CLEAN.encode()))))
    assert stage_rows(shared_connection, "-") == stage_rows(shared_connection, io.StringIO(CLEAN)) == ROWS


def test_files_of_a_glob_may_differ_in_format(shared_connection, write_file, tmp_path):
    write_file("user,item,rating\n1,7,1\n2,7,1\n", "a.csv")
    write_file("rating;item;user\n5;7;2\n2;007;1\n", "b.csv")
    assert stage_rows(shared_connection, tmp_path / "*.csv") == [(1, "007", 2), (1, "7", 1), (2, "7", 5)]


def test_grid_gives_a_row_for_each_filled_cell(shared_connection, write_file):
    path = write_file(",007,Zoë\n1,4.5,3\n2,0,\n")
    assert stage_rows(shared_connection, path, grid=True) == ROWS
    with pytest.raises(DataError, match="line 3"):
        stage_rows(shared_connection, write_file(",007,Zoë\n1,4.5,3\n2,0,x\n"), grid=True)


@pytest.mark.parametrize(("content", "message"), [("5,3,4\n4,1,1\n4,2,5", "user '4'"), ("5,3,3\n4,1,1", "item '3'")])
def test_a_grid_without_its_ids_is_refused(empty_db, content, message):
    with pytest.raises(DataError, match=f"{message} more than once.*header"):
        empty_db.load_ratings(make_csv(content), grid=True)


def test_undetectable_encoding_must_be_named(shared_connection, write_file):
    path = write_file("user,item\n1,Война и мир\n2,Преступление и наказание\n".encode("cp1251"))
    with pytest.raises(DataError, match="encoding="):
        stage_rows(shared_connection, path)
    assert stage_rows(shared_connection, path, encoding="cp1251")[0] == (1, "Война и мир", None)


@pytest.mark.parametrize("item", ["€", "™®"])
def test_unusual_characters_are_decoded_as_utf8(shared_connection, write_file, item):
    assert stage_rows(shared_connection, write_file(f"user,item\n1,{item}\n2,x\n"))[0] == (1, item, None)


def test_ids_stay_exact(shared_connection, write_file):
    ids = ["#1", "007", "7", "NA", "Null", "1e5", "1.10", "+7", "9" * 30, "x'); DROP TABLE t; --", "{}", "%s"]
    path = write_file("".join(f"{item}\t9007199254740993\n" for item in ids))
    assert stage_rows(shared_connection, path, column_count=2) == sorted((item, 9007199254740993) for item in ids)


def test_encoding_types_and_errors_are_detected_after_the_first_blocks(shared_connection, write_file):
    lines = "".join(f"{user},1000000,4\n" for user in range(100_000))
    rows = stage_rows(shared_connection, write_file((lines + '"Zoë, café",007,4.5\n').encode("cp1252")))
    assert (len(rows), rows[0], rows[-1]) == (100_001, ("0", "1000000", 4), ("Zoë, café", "007", 4.5))
    with pytest.raises(DataError, match="line 200001 "):
        stage_rows(shared_connection, write_file(lines * 2 + "1,2\n" + lines))


def test_quoted_newlines_may_span_blocks(shared_connection, write_file, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_SIZE", 50)
    lines = "user,item,rating,note\n" + "".join(f'{user},1,4,"a\n\nb,c"\n' for user in range(300))
    assert len(stage_rows(shared_connection, write_file(lines))) == 300
    with pytest.raises(DataError, match="line 902 "):
        stage_rows(shared_connection, write_file(lines + "1,2,good,\n"))


@pytest.mark.parametrize("title", ["// orders, from March", "```json", "Orders"])
def test_json_under_a_title_is_not_read_as_baskets(empty_db, title):
    with pytest.raises(DataError, match=r"not valid JSON.*line 1"):
        empty_db.load_ratings(make_csv(title, '[{"user": 1, "item": "x", "note": "a"},', '{"user": 2, "item": "y"}]'))


def test_numeric_option_matches_a_name_before_a_position(run):
    workbook = openpyxl.Workbook()
    workbook.active.append(["other"])
    sheet = workbook.create_sheet("2024")
    for row in (["user", "item", "2023"], [1, 2, 4]):
        sheet.append(row)
    workbook.save("sales.xlsx")
    assert "rating = '2023'" in run("load s.duckdb sales.xlsx --sheet 2024 --rating 2023")
    assert "1 unchanged" in run("load s.duckdb sales.xlsx --sheet 2 --rating 3")


INVALID_FILES = [
    ("user,item,date\n1,1,01/02/2024\n", "line 2 .*day_first"),
    ("user,item,date\n1,1,13/02/2024\n1,2,02/13/2024\n", "line 2 .*line 3"),
    ("user,item,date\n1,1,soon\n", "line 2 .*time=False"),
    ("user,item,date\n1,1,2024-01-31 14:30:00 CET\n", "time cannot be read"),
    ("user,item,rating,score\n1,2,3,4\n", "'rating', 'score'.*rating="),
    ("user_id,customer_id,item\n1,2,3\n", "user="),
    (",10,11\n1,4,5\n", "grid=True"),
    ("user,10,11\n1,4,5\n", "grid=True"),
    ("who,what,how\n1,2,3\n", "user="),
    ("1,2,3\n1,3,13883\n", "line 2 .*rating=False"),
    ("1,2,3,9.99,1700000000\n", "rating="),
    ("1,2,3,9.99\n", "rating="),
    (CLEAN + "\n3,4\n", "line 6 .*skip_bad_rows"),
    (CLEAN + "3,4,4,5\n", "line 5 "),
    ('user,item,note\n1,2,"open\n3,4,x\n', "line 2 "),
    (CLEAN + "3,4,good\n", "line 5 .*'good'"),
    (CLEAN + "3,4,inf\n", "line 5 .*finite"),
    ("user;item;rating\n1;2;3,125\n", "decimal="),
    (CLEAN + "3,9.78E+12,1\n", "line 5 .*lost digits"),
    (CLEAN + f"3,{'x' * 1001},1\n", "1,000 characters"),
    (CLEAN + "3,4,\x1b[2J\n", r"\\x1b"),
    ("user,item,rating\n1,2,\n", "rating=False"),
    ('{"user": 1, "item": 2}\n{"user": 1,\n', "line 2 "),
    ('[{"user": 1,\n"item": 2}', "not valid JSON"),
    ("", "empty"),
    (b"PAR1 cut short", "Cannot read"),
    (gzip.compress(CLEAN.encode())[:-9], "Cannot read"),
    (CLEAN.replace("ë", "e").encode("utf-16-le"), "encoding="),
]


@pytest.mark.parametrize(("content", "message"), INVALID_FILES, ids=[message for _, message in INVALID_FILES])
def test_invalid_file_is_refused_with_its_cause(shared_connection, write_file, content, message):
    with pytest.raises(DataError, match=message):
        stage_rows(shared_connection, write_file(content))


def test_line_length_is_limited(shared_connection, write_file):
    with pytest.raises(LimitError, match="line of over"):
        stage_rows(shared_connection, write_file(CLEAN + "x" * 2_000_000))


def test_sheet_dimension_is_limited(shared_connection, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = 1
    workbook.active["ZZ100000"] = 1
    workbook.save(tmp_path / "sparse.xlsx")
    with pytest.raises(LimitError, match="reaches ZZ100000"):
        stage_rows(shared_connection, tmp_path / "sparse.xlsx")


def test_gzip_ratio_is_limited(shared_connection, write_file, monkeypatch):
    monkeypatch.setattr(files, "GZIP_ALLOWANCE_BYTES", 1000)
    with pytest.raises(LimitError, match="expands"):
        stage_rows(shared_connection, write_file(gzip.compress(b"1,2\n" * 500_000)))


def test_unpacked_workbook_size_is_limited(shared_connection, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("[Content_Types].xml", " " * 20_000)
    with pytest.raises(LimitError, match="workbooks"):
        stage_rows(shared_connection, tmp_path / "big.xlsx")


IDS = st.integers(0, 10**20).map(str) | st.text("abc07é#'\",;| ", min_size=1, max_size=6).map("x{}z".format)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    ratings_by_pair=st.dictionaries(
        st.tuples(IDS, IDS), st.integers(-20, 20).map(lambda quarters: quarters / 4), min_size=1, max_size=8
    ),
    column_order=st.permutations(["userId", "Item ID", "stars"]),
    file_format=st.sampled_from([",", ";", "\t", "|", "json", "parquet"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    decimal=st.sampled_from(".,"),
    is_compressed=st.booleans(),
)
def test_written_ratings_are_read_back(
    shared_connection, ratings_by_pair, column_order, file_format, encoding, newline, decimal, is_compressed
):
    expected = sorted((user, item, rating) for (user, item), rating in ratings_by_pair.items())
    frame = pd.DataFrame(expected, columns=["userId", "Item ID", "stars"])[column_order]
    if file_format == "parquet":
        content = frame.to_parquet()
    elif file_format == "json":
        content = frame.to_json(orient="records", lines=newline == "\n", force_ascii=False).encode(encoding)
    else:
        content = frame.to_csv(sep=file_format, index=False, lineterminator=newline, decimal=decimal).encode(encoding)
    if is_compressed:
        content = gzip.compress(content)
    rows = stage_rows(shared_connection, io.BytesIO(content))
    assert sorted((str(user), str(item), rating) for user, item, rating in rows) == expected
