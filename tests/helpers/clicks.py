"""A generated click log."""

import numpy as np
import pandas as pd

START = pd.Timestamp("2024-01-01")


def make_clicks(session_count=60, item_count=30, seed=0):
    """Return `user_id, session_id, item_id, time, event`, with one session an hour and one view a minute.

    A view repeats an earlier one a quarter of the time, and mostly goes on from item i to i + 1 or i + 2.
    Every third session is a user's, who logs in after its first view.
    """
    random = np.random.default_rng(seed)
    rows = []
    for session in range(session_count):
        items = [int(random.integers(item_count))]
        for _ in range(random.integers(1, 6)):
            draw = random.random()
            if draw < 0.25:
                items.append(int(random.choice(items)))
            elif draw < 0.85:
                items.append((items[-1] + int(random.choice([1, 1, 2]))) % item_count)
            else:
                items.append(int(random.integers(item_count)))
        for index, item in enumerate(items):
            is_logged_in = session % 3 == 0 and index > 0
            time = START + pd.Timedelta(hours=session, minutes=index)
            rows.append((session % 7 if is_logged_in else None, f"s{session}", item, time, "view"))
    frame = pd.DataFrame(rows, columns=["user_id", "session_id", "item_id", "time", "event"])
    return frame.astype({"user_id": "Int64"})
