"""Add the history: a row for each order line, repeat, count or event."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# The second holds the lines that the saved source gave last time: only these go when the source drops them.
TABLES = ("cf_events", "cf_sourced_events")


def upgrade() -> None:
    # Ids have the types that cf_ratings has by now.
    types: dict[str, str] = dict(
        op.get_bind().execute(sa.text("SELECT column_name, column_type FROM (DESCRIBE cf_ratings)")).all()
    )
    user, item = (sa.String if types[key] == "VARCHAR" else sa.BigInteger for key in ("user_id", "item_id"))
    for table in TABLES:
        op.create_table(
            table,
            sa.Column("user_id", user),
            sa.Column("item_id", item, nullable=False),
            sa.Column("happened_at", sa.DateTime),
            sa.Column("event", sa.String, nullable=False, server_default="purchase"),
            sa.Column("quantity", sa.Double, nullable=False, server_default=sa.text("1")),
            sa.Column("order_id", sa.BigInteger),
            sa.CheckConstraint("isfinite(quantity)"),
        )


def downgrade() -> None:
    for table in TABLES:
        op.drop_table(table)
