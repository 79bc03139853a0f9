"""Wrote the two archives, when run in an empty folder with the cfsql of commit ee143d2. It is never run again.

Each has a store, a snapshot of it, and as JSON what that commit read there.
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
from cfsql import Model


def frames(user, item):
    random = np.random.default_rng(1)
    taste = random.normal(size=(160, 2)) @ random.normal(size=(2, 30))
    who, what = np.nonzero(random.random(taste.shape) < 0.6 / (1 + np.exp(-2 * taste)))
    stars = np.clip(np.round(3.2 + taste[who, what] + random.normal(0, 0.7, len(who))), 1, 5)
    times = pd.to_datetime(1_700_000_000 + 3600 * random.integers(0, 2000, len(who)), unit="s")
    ratings = pd.DataFrame({"user": map(user, who + 1), "item": map(item, what + 1), "stars": stars, "time": times})
    catalog = [(item(number), f"Film {number}", number % 4) for number in range(1, 33)]
    return ratings, pd.DataFrame(catalog, columns=["item_id", "title", "stock"])


def digest(rows):
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def contents(path, user, item):
    def plain(frame):
        return json.loads(frame.to_json(orient="split", index=False, date_format="iso", double_precision=15))

    with cfsql.connect(path, read_only=True) as db:
        tables = db.sql("SELECT table_name FROM duckdb_tables() ORDER BY 1").table_name
        cells = {name: plain(db.sql(f"SELECT COLUMNS(*)::VARCHAR FROM {name} ORDER BY ALL")) for name in tables}
        return {
            "tables": {
                name: (table["columns"], len(table["data"]), digest(table["data"])) for name, table in cells.items()
            },
            "models": {name: vars(model) for name, model in db.models().items()},
            "lists": {name: plain(db.recommend(user(3), model=name)) for name in db.models()},
            "basket": plain(db.recommend_for([item(1), item(2)])),
            "similar": plain(db.similar_items(item(1), model="walker")),
            "prediction": db.predict(user(3), item(5)),
        }


def write(kind, user, item):
    ratings, catalog = frames(user, item)
    os.environ["SHOP_URL"] = f"sqlite:///{kind}.sqlite"
    with cfsql.connect(f"{kind}.duckdb") as db:
        db.sql(f"CREATE TABLE reviews AS FROM {parquet(ratings)}")
        db.set_source("ratings", "reviews", scale=(1, 5))
        db.load_items(catalog)
        db.define("top", Model.preset("top", where="stock > 0", because=True))
        db.define("classic", Model.preset("pearsonR+", k=7, exclude=[item(4)]))
        db.define("walker", Model.preset("walk", power=0.7, recency=0.4, store=5))
        # Settings that these two never read.
        db.define("bought", Model.preset("also_bought", power=3))
        db.define("sellers", Model.preset("popular", recency=1))
        db.refresh()
        db.tune("stars")
        db.rate(user(3), item(30))
        db.rate(user(999), item(1), 4)
        db.forget_user(user(7))
        db.export("env:SHOP_URL", table="recommendations", save=True)
        db.refresh()
    # From a copy, so that the store remembers no path.
    shutil.copy(f"{kind}.duckdb", f"{kind}-copy.duckdb")
    cfsql.refresh(f"{kind}-copy.duckdb", publish=f"{kind}-live.duckdb")
    shutil.copy(f"{kind}-live.duckdb", f"{kind}-snapshot.duckdb")
    for name in (kind, f"{kind}-snapshot"):
        Path(f"{name}.json").write_text(json.dumps(contents(f"{name}.duckdb", user, item)))
        yield from (f"{name}.duckdb", f"{name}.json")


def parquet(frame):
    frame.to_parquet("reviews.parquet")
    return "'reviews.parquet'"


if __name__ == "__main__":
    for kind, ids in {"integers": (int, int), "text": ("u{}".format, "{:03}".format)}.items():
        with tarfile.open(f"{kind}.tar.xz", "w:xz") as archive:
            for file in write(kind, *ids):
                archive.add(file)
