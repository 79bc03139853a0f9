"""Wrote the two archives, when run in an empty directory with cfsql 0.2.0 (commit 5faf23a). It is never run again.

Each archive has a store, a snapshot of it, the target of its saved export, and as JSON what 0.2.0 read from them.
"""

import hashlib
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd

import cfsql

ID_FORMATS = {"integers": (int, int), "text": ("u{}".format, "{:03}".format)}


def make_order_lines(format_user, format_item):
    """Return a shop's log with repeats, views, carts, returns, guests and one customer's phone number."""
    random = np.random.default_rng(3)
    taste = np.exp(random.normal(size=(160, 2)) @ random.normal(size=(2, 30)))
    lines = []
    for order_id in range(1, 701):
        user = int(random.integers(160))
        customer = None if order_id % 10 == 0 else format_user(user + 1)
        ordered_at = pd.Timestamp("2024-01-01") + pd.Timedelta(hours=3 * order_id)
        event = random.choice(["purchase", "view", "cart"], p=[0.8, 0.15, 0.05])
        for item in random.choice(30, 3, replace=False, p=taste[user] / taste[user].sum()) + 1:
            line = {"order_id": order_id, "customer_id": customer, "sku": format_item(item), "title": f"Item {item}"}
            lines.append(line | {"event": event, "quantity": int(random.integers(1, 4)), "ordered_at": ordered_at})
            if event == "purchase" and random.random() < 0.05:
                lines.append(lines[-1] | {"event": "refund", "ordered_at": ordered_at + pd.Timedelta(days=2)})
    frame = pd.DataFrame(lines).convert_dtypes()
    frame.loc[0, "phone"] = "555-0100"
    return frame


def make_ratings(format_user, format_item):
    random = np.random.default_rng(4)
    users, items = np.nonzero(random.random((160, 30)) < 0.15)
    columns = {"user": map(format_user, users + 1), "item": map(format_item, items + 1)}
    return pd.DataFrame(columns).assign(stars=random.integers(1, 6, len(users)), time=pd.Timestamp("2024-02-01"))


def to_json(frame):
    return json.loads(frame.to_json(orient="split", index=False, date_format="iso", double_precision=15))


def describe_table(db, name):
    cells = to_json(db.sql(f"SELECT COLUMNS(*)::VARCHAR FROM {name} ORDER BY ALL"))
    return cells["columns"], len(cells["data"]), hashlib.sha256(json.dumps(cells["data"]).encode()).hexdigest()


def read_contents(path, format_user, format_item):
    with cfsql.connect(path, read_only=True) as db:
        table_names = db.sql("SELECT table_name FROM duckdb_tables() ORDER BY 1").table_name
        return {
            "tables": {name: describe_table(db, name) for name in table_names},
            "models": {name: vars(model) for name, model in db.models().items()},
            "lists": {name: to_json(db.recommend(format_user(3), model=name)) for name in db.models()},
            "basket": to_json(db.recommend_for([format_item(1), format_item(2)], model="together")),
            "similar": to_json(db.similar_items(format_item(1))),
            "prediction": db.predict(format_user(3), format_item(5)),
        }


def write_files(kind, format_user, format_item):
    lines = make_order_lines(format_user, format_item)
    lines.drop(columns=["title", "phone"]).to_parquet("lines.parquet")
    catalog = pd.DataFrame({"item_id": map(format_item, range(1, 33))})
    os.environ["SHOP_URL"] = f"sqlite:///{kind}.sqlite"
    with cfsql.connect(f"{kind}.duckdb") as db:
        db.sql("CREATE TABLE order_lines AS FROM 'lines.parquet'")
        db.set_source("ratings", "order_lines")
        db.load_ratings(make_ratings(format_user, format_item), scale=(1, 5))
        db.load_items(lines)
        db.load_items(catalog.assign(stock=np.arange(32) % 5, aisle=[f"aisle {index % 7}" for index in range(32)]))
        rules = {"where": "stock > 0", "max_per": {"aisle": 2}, "boost": "1 + stock / 10", "exclude": [format_item(4)]}
        db.define("top", cfsql.Model.preset("top", because=True, **rules))
        db.refresh()
        db.dismiss({format_user(3): [db.recommend(format_user(3)).item_id[0]], format_user(7): [format_item(2)]})
        db.dismiss({format_user(5): [format_item(9)]}, until="2100-01-01")
        db.record(format_user(999), format_item(1), "view", at="2024-04-01")
        db.record(None, format_item(2), order=9001, at="2024-04-01")
        db.forget_user(format_user(7))
        db.export("env:SHOP_URL", table="recommendations", save=True)
        db.refresh()
        assert set(db.models()) == {"top", "stars", "trending", "together", "again"}
    # Published from a copy, so that the store has no saved path.
    shutil.copy(f"{kind}.duckdb", f"{kind}-copy.duckdb")
    cfsql.refresh(f"{kind}-copy.duckdb", publish=f"{kind}-live.duckdb")
    shutil.copy(f"{kind}-live.duckdb", f"{kind}-snapshot.duckdb")
    yield f"{kind}.sqlite"
    for name in (kind, f"{kind}-snapshot"):
        Path(f"{name}.json").write_text(json.dumps(read_contents(f"{name}.duckdb", format_user, format_item)))
        yield from (f"{name}.duckdb", f"{name}.json")


if __name__ == "__main__":
    for kind, id_formats in ID_FORMATS.items():
        with tarfile.open(f"{kind}.tar.xz", "w:xz") as archive:
            for file in write_files(kind, *id_formats):
                archive.add(file)
