"""Load files, frames and tables of other databases into the store.

Data flows through the modules in this order:

1. `readers` and `remote` turn an input into a `table.SourceTable`.
2. `parts` reshapes each table (`layouts`), assigns its columns to roles (`roles`) and applies `where`.
3. `checking` copies each part to a temporary table, with a problem code on every unusable row.
4. `staging` and `item_staging` reduce the usable rows to one for each pair or item.
5. `ratings`, `events` and `catalog` merge them into the store. `syncing` does so for saved `sources`.
"""
