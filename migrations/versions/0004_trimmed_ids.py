"""Remove the whitespace around text ids, which loads from frames and Parquet used to keep."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

PADDING = " \t\r\n\xa0\u200b\ufeff"
PAIR = ("user_id", "item_id")
# The id columns of each table, and whether they identify a row.
TABLES = {
    "cf_ratings": (PAIR, True),
    "cf_sourced": (PAIR, True),
    "cf_items": (("item_id",), True),
    "cf_events": (PAIR, False),
    "cf_sourced_events": (PAIR, False),
    "cf_dismissed": (PAIR, False),
}


def trim_ids(table_name: str, id_names: tuple[str, ...], is_unique: bool) -> None:
    """Trim one table's text ids. A row whose trimmed key is another row's stays as it is, so that none is lost."""
    connection = op.get_bind()
    described = connection.execute(sa.text(f"SELECT column_name, column_type FROM (DESCRIBE {table_name})"))
    text_names = [name for name, type_ in described if name in id_names and type_ == "VARCHAR"]
    if not text_names:
        return
    table = sa.table(table_name, sa.column("rowid"), *map(sa.column, id_names))
    trimmed = {name: sa.func.trim(table.c[name], PADDING) for name in text_names}
    is_padded = sa.or_(*(table.c[name] != value for name, value in trimmed.items()))
    if connection.execute(sa.select(table.c.rowid).where(is_padded).limit(1)).first() is None:
        return
    update = sa.update(table).where(is_padded).values(trimmed)
    if is_unique:
        keys = [trimmed.get(name, table.c[name]) for name in id_names]
        first_rows = sa.select(sa.func.min(table.c.rowid)).group_by(*keys).having(sa.func.bool_and(is_padded))
        update = update.where(table.c.rowid.in_(first_rows.correlate(None)))
    op.execute(str(update.compile(connection, compile_kwargs={"literal_binds": True})))


def upgrade() -> None:
    for table_name, (id_names, is_unique) in TABLES.items():
        trim_ids(table_name, id_names, is_unique)


def downgrade() -> None:
    """Trimmed ids are valid in the earlier format too."""
