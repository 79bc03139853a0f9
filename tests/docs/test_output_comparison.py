"""The comparison of documented and actual output accepts only the differences that it should."""

import pytest

from tests.helpers.pages import find_mismatches

DOCUMENTED_OUTPUT = "built in 0.1 s (sql engine): 3000 rows\nmug  0.2500\ntea  120.0000\n"
FIRST_OUTPUT_LINE_NUMBER = 6


@pytest.fixture
def page(tmp_path):
    path = tmp_path / "page.md"
    path.write_text(f"```sh\ncfsql status\n```\n\n```text\n{DOCUMENTED_OUTPUT}```\n")
    return path


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("built in 0.1 s (sql engine)", "2027-01-05T10:00:00+00:00 built in 2.5 s (kernel engine)"),
        ("mug  ", " mug "),
        ("0.2500", "0.2501"),
        ("120.0000", "120.1000"),
    ],
)
def test_timings_padding_and_rounding_may_differ(page, original, replacement):
    assert find_mismatches(page, [DOCUMENTED_OUTPUT.replace(original, replacement)]) == []


@pytest.mark.parametrize(
    ("original", "replacement", "line_offsets"),
    [
        pytest.param("3000", "3001", [0], id="integer"),
        pytest.param("0.2500", "0.2510", [1], id="decimal"),
        pytest.param("0.2500", "-0.2500", [1], id="sign"),
        pytest.param("mug", "jug", [1], id="text"),
        pytest.param("mug  0.2500\ntea  120.0000", "tea  120.0000\nmug  0.2500", [1, 2], id="order"),
        pytest.param("tea  120.0000\n", "", [2], id="missing line"),
        pytest.param("120.0000\n", "120.0000\nurn\n", [3], id="extra line"),
    ],
)
def test_any_other_difference_is_a_mismatch(page, original, replacement, line_offsets):
    mismatches = find_mismatches(page, [DOCUMENTED_OUTPUT.replace(original, replacement)])
    assert [mismatch.line_number - FIRST_OUTPUT_LINE_NUMBER for mismatch in mismatches] == line_offsets
