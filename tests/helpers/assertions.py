"""Comparisons of result frames."""

import numpy as np
import pandas as pd


def assert_frames_close(left, right, tolerance=1e-9):
    """Assert equal columns, types and rows, within `tolerance`. The index is ignored."""
    left = left.reset_index(drop=True)
    right = right.reset_index(drop=True)
    pd.testing.assert_frame_equal(left, right, check_exact=False, rtol=tolerance, atol=tolerance)


def assert_same_lists(left, right, value, tolerance=1e-5):
    """Assert that two neighbor or recommendation tables differ only in entries that tie at the end of a list.

    `value` names the column that orders each list.
    """
    list_key = "user_id" if "user_id" in left else "item_id"
    entry_key = "neighbor_id" if "neighbor_id" in left else "item_id"
    assert left.groupby(list_key).size().equals(right.groupby(list_key).size())

    right_value = f"{value}_right"
    merged = left.merge(right, on=[list_key, entry_key], how="outer", suffixes=("", "_right"), indicator="side")
    shared = merged[merged.side == "both"]
    np.testing.assert_allclose(shared[value], shared[right_value], rtol=tolerance, atol=tolerance)

    def sort_magnitudes(side, column):
        rows = merged[merged.side == side]
        return rows.assign(magnitude=rows[column].abs()).sort_values([list_key, "magnitude"]).magnitude

    left_only = sort_magnitudes("left_only", value)
    right_only = sort_magnitudes("right_only", right_value)
    assert not left_only.isna().any()
    np.testing.assert_allclose(left_only, right_only, rtol=tolerance, atol=tolerance)
