"""Create the fixed tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    # Ids start as integers. A load that brings text ids rebuilds the table.
    op.create_table(
        "cf_ratings",
        sa.Column("user_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("item_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("rating", sa.Double),
        sa.Column("rated_at", sa.DateTime),
        sa.CheckConstraint("isfinite(rating)"),
    )
    op.create_table("cf_items", sa.Column("item_id", sa.BigInteger, primary_key=True, autoincrement=False))
    op.create_table(
        "cf_models",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("settings", sa.String, nullable=False),
        sa.Column("tuning", sa.String),
        sa.Column("built", sa.String),
        sa.Column("defined_at", sa.DateTime, nullable=False),
        sa.Column("refreshed_at", sa.DateTime),
    )
    op.create_table(
        "cf_refreshes",
        sa.Column("refresh_id", sa.BigInteger, nullable=False),
        sa.Column("started_at", sa.DateTime, nullable=False),
        sa.Column("model", sa.String),
        sa.Column("status", sa.String, nullable=False),
        sa.Column("engine", sa.String),
        sa.Column("seconds", sa.Double),
        sa.Column("stages", sa.String),
        sa.Column("ratings", sa.BigInteger),
        sa.Column("users", sa.BigInteger),
        sa.Column("items", sa.BigInteger),
        sa.Column("neighbors", sa.BigInteger),
        sa.Column("recommendations", sa.BigInteger),
        sa.Column("coverage", sa.Double),
        sa.Column("error", sa.String),
    )
    op.create_table(
        "cf_settings", sa.Column("key", sa.String, nullable=False), sa.Column("value", sa.String, nullable=False)
    )
    # Hashes of forgotten users' ids, so that a saved source cannot bring them back.
    op.create_table("cf_forgotten", sa.Column("user_hash", sa.String, nullable=False))
    # The rows that the saved source gave last time: only these go when the source drops them.
    op.create_table(
        "cf_sourced",
        sa.Column("user_id", sa.String, nullable=False),
        sa.Column("item_id", sa.String, nullable=False),
        sa.Column("row_hash", sa.BigInteger, nullable=False),
    )


def downgrade() -> None:
    for table in ("sourced", "forgotten", "settings", "refreshes", "models", "items", "ratings"):
        op.drop_table(f"cf_{table}")
