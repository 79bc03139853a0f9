"""Add the items that are not to be offered to a user, for good or until a time."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # Copied from cf_ratings, so that the ids have the types that it has by now.
    op.execute(sa.text("CREATE TABLE cf_dismissed AS SELECT user_id, item_id FROM cf_ratings LIMIT 0"))
    op.add_column("cf_dismissed", sa.Column("until", sa.DateTime))


def downgrade() -> None:
    op.drop_table("cf_dismissed")
