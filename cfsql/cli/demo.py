"""`cfsql demo`: load, refresh and query a small generated sample."""

from __future__ import annotations

import itertools
import random
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

import cfsql
from cfsql.cli.output import print_frame, print_message, show_progress

if TYPE_CHECKING:
    import pandas as pd

# Each title is one prefix followed by one suffix.
TITLE_PARTS_BY_GENRE = {
    "space": (("Return to", "Signal from", "Escape from", "Last Ship to"), ("Mars", "Titan", "Orion", "the Void")),
    "crime": (
        ("Murder at", "The Heist at", "Alibi at", "Witness at"),
        ("Pier Nine", "the Opera", "Dawn", "Cold Creek"),
    ),
    "romance": (("Letters from", "A Summer in", "Meet Me in", "Dancing in"), ("Lisbon", "Kyoto", "the Rain", "Verona")),
    "family": (("The Brave", "The Tiny", "The Runaway", "The Flying"), ("Otter", "Robot", "Dragon", "Teapot")),
    "horror": (("Night of", "Curse of", "House of", "Whispers of"), ("the Crows", "the Marsh", "Mirrors", "the Deep")),
}
EXAMPLE_USER_ID = 2
EXAMPLE_QUERIES = (
    f"SELECT * FROM cf_top_recommend({EXAMPLE_USER_ID})",
    "SELECT * FROM cf_top_recommend_for([1, 2], n := 5)",
    f"SELECT * FROM cf_classic_predictions WHERE user_id = {EXAMPLE_USER_ID} ORDER BY prediction DESC LIMIT 5",
)
_HIGHEST_RATINGS = """
SELECT rating::INT AS stars, title FROM cf_ratings JOIN cf_items USING (item_id) WHERE user_id = ?
ORDER BY rating DESC, item_id LIMIT 4
"""


def make_sample(users: int = 400) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return ratings `(user_id, item_id, rating)` and a catalogue `(item_id, title, genre)`.

    Each user mostly rates one genre, and dislikes another. The docs show output for this exact sample.
    """
    import pandas as pd

    catalog: list[tuple[int, str, str]] = []
    for genre, (prefixes, suffixes) in TITLE_PARTS_BY_GENRE.items():
        for prefix, suffix in itertools.product(prefixes, suffixes):
            catalog.append((len(catalog) + 1, f"{prefix} {suffix}", genre))

    generator = random.Random(0)
    item_biases = {item_id: generator.gauss(0, 0.4) for item_id, _, _ in catalog}
    ratings = []
    for user_id in range(1, users + 1):
        favorite_genre, disliked_genre = generator.sample(list(TITLE_PARTS_BY_GENRE), 2)
        genre_biases = {favorite_genre: 1.2, disliked_genre: -1.3}
        user_mean = generator.gauss(3.1, 0.3)
        for item_id, _, genre in catalog:
            probability = 0.55 if genre == favorite_genre else 0.08
            if generator.random() < probability * (1 + item_biases[item_id]):
                rating = user_mean + item_biases[item_id] + genre_biases.get(genre, 0) + generator.gauss(0, 0.5)
                ratings.append((user_id, item_id, min(5, max(1, round(rating)))))
    return (
        pd.DataFrame(ratings, columns=["user_id", "item_id", "rating"]),
        pd.DataFrame(catalog, columns=["item_id", "title", "genre"]),
    )


def run_demo(
    db: Annotated[Path | None, Argument(help="Where to keep the result; cfsql-demo.duckdb by default.")] = None,
) -> None:
    """Run the whole job on a small generated sample. Needs no network."""
    if db is not None and db.exists():
        raise cfsql.ConfigError(f"{db} exists, and the demo would mix made-up ratings into it. Name a new file.")
    path = db or _find_unused_path()
    ratings, catalog = make_sample()
    with cfsql.connect(path) as database:
        print_message(f"This sample is generated: {len(ratings):,} made-up ratings of {len(catalog)} made-up films.\n")
        database.load_ratings(ratings, scale=(1, 5))
        database.load_items(catalog)
        database.define("classic", cfsql.Model.preset("user_pearson"))
        with show_progress() as progress:
            print_message(database.refresh(progress=progress))
        _print_examples(database)
    print_message(f"\nIt is all in {path}. Try these, here or in any DuckDB client:")
    for query in EXAMPLE_QUERIES:
        print_message(f'  cfsql sql {path} "{query}"')


def _find_unused_path() -> Path:
    path = Path("cfsql-demo.duckdb")
    number = 1
    while path.exists():
        number += 1
        path = Path(f"cfsql-demo-{number}.duckdb")
    return path


def _print_examples(database: cfsql.Database) -> None:
    print_message(f"\nUser {EXAMPLE_USER_ID} liked:")
    print_frame(database.sql(_HIGHEST_RATINGS, [EXAMPLE_USER_ID]))
    print_message("\nThe default model, top, recommends:")
    print_frame(database.recommend(EXAMPLE_USER_ID, 5, because=True)[["rank", "score", "title", "because_title"]])
    print_message("\nThe classic way, user-based Pearson ranked by mean-centred prediction:")
    print_frame(database.recommend(EXAMPLE_USER_ID, 5, "classic")[["rank", "score", "title", "genre"]])
