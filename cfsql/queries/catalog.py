"""Reading the catalogue: its ids, users' SQL on its columns, and its text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import identifier
from cfsql.expressions import Expr, IdPredicate, Query
from cfsql.ids import cast_id, to_text
from cfsql.schema import CATALOG, SchemaInfo, declare_table

# A macro's parameter would shadow a column of the same name.
MACRO_PARAMETERS = ("user", "item", "id", "items", "ratings", "n", "recent", "allow", "exclude", "skip", "repeats")
_NAMES = "|".join(MACRO_PARAMETERS)
_SHADOWED_COLUMN = re.compile(
    rf"""(?<![\w.$"])("(?:{_NAMES})"|{_NAMES})(?![\w$"]|\s*[.(])|'[^']*'|"[^"]*"|--.*|/\*(?s:.*?)\*/""", re.IGNORECASE
)
MAX_TEXT_LENGTH = 1_000  # characters that are read of each column


def get_catalog_id(schema: SchemaInfo, catalog: sa.FromClause = CATALOG) -> Expr:
    """Return the catalogue's id, in the type that the ratings use for items."""
    if schema.text_catalog == schema.text_items:
        return catalog.c.item_id
    return cast_id(catalog.c.item_id, schema.text_items)


def embed_user_sql(sql: str, *, saved: bool = False) -> Expr:
    """Wrap a user's SQL expression. If it is `saved` in macros, columns named like a parameter are qualified."""
    if saved:
        sql = _SHADOWED_COLUMN.sub(lambda match: f"{CATALOG.name}.{match[1]}" if match[1] else match[0], sql)
    return sa.literal_column(f"({sql}\n)")  # the newline ends any comment


def build_condition(where: str | Mapping[str, Sequence[object]], schema: SchemaInfo, *, saved: bool = False) -> Expr:
    """Build `where` from SQL, or from each column's allowed values. A list column has to contain one of them."""
    if isinstance(where, str):
        return embed_user_sql(where, saved=saved)
    conditions = []
    for column, values in where.items():
        matches = [_has_value(sa.column(column), value, is_list=column in schema.list_columns) for value in values]
        conditions.append(sa.or_(sa.false(), *matches))
    return sa.and_(sa.true(), *conditions)


def _has_value(column: Expr, value: object, *, is_list: bool) -> Expr:
    if not is_list:
        return column == value
    if value is None:
        return func.coalesce(func.len(column), 0) == 0
    return func.list_contains(sa.cast(column, sa.ARRAY(sa.String)), to_text(sa.literal(value)))


def build_item_filter(condition: Expr, schema: SchemaInfo) -> IdPredicate:
    """Return a predicate for the items whose catalogue row meets `condition`."""
    return lambda item: item.in_(sa.select(get_catalog_id(schema)).where(condition).correlate(None))


def join_catalog(query: Query, item: Expr, schema: SchemaInfo, columns: Sequence[str] | None = None) -> Query:
    """Add the catalogue's `columns` for `item`. None adds all that it has when the query runs."""
    catalog = declare_table(CATALOG.name, *{"item_id", *(columns or ())})
    if columns is None:
        query = query.add_columns(sa.literal_column(f"{CATALOG.name}.* EXCLUDE (item_id)"))
    else:
        query = query.add_columns(*(catalog.c[column] for column in columns))
    return query.outerjoin(catalog, get_catalog_id(schema, catalog) == item)


def select_catalog_text(schema: SchemaInfo) -> Query:
    """Select `item_id, text`. A category code gets its column's index as a prefix, so that codes cannot collide."""
    parts: list[Expr] = []
    for index, column in enumerate(schema.text_columns):
        text = to_text(identifier(column))
        if column in schema.code_columns:
            parts.append(sa.literal(f"column{index}code").concat(text))
        else:
            parts.append(func.left(text, MAX_TEXT_LENGTH))
    item = get_catalog_id(schema).label("item_id")
    return sa.select(item, func.concat_ws(" ", *parts).label("text")).select_from(CATALOG)


def select_catalog_words(schema: SchemaInfo) -> Query:
    """Select `word, item_id`: the hash of each distinct word of each item."""
    texts = select_catalog_text(schema).subquery("texts")
    tokens = func.regexp_split_to_array(func.lower(texts.c.text), r"[^\pL\pM\pN]+")
    word = func.unnest(func.list_distinct(tokens)).label("word")
    words = sa.select(word, texts.c.item_id).where(texts.c.item_id.is_not(None)).subquery("tokens")
    word_hash = sa.cast(func.hash(words.c.word).op(">>")(1), sa.BigInteger)
    return sa.select(word_hash.label("word"), words.c.item_id).where(words.c.word != "")
