"""Recognize column names, find the header row, and resolve the options that name a column."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from cfsql.errors import DataError
from cfsql.ingest.options import HISTORY_ROLES, Kind, LoadOptions
from cfsql.ingest.table import SourceTable, make_column_names
from cfsql.validation import format_value

HEAD_ROWS = 200  # rows that are examined to detect the separator and the header

_USER = "user|customer|client|member|visitor|reviewer|rater|reader|buyer|shopper|person|listener|player|household"
_ITEM = "item|product|movie|film|book|article|song|track|artist|game|anime|recipe|business|video|joke|stock|lineitem"
_OTHER_ITEM = (
    "place|venue|restaurant|hotel|location|course|news|post|app|album|show|wine|beer|dish|job|content|offer|listing"
)
_SUFFIX = "(id|code|no|nr|number|key|uuid)"
_EVENT = "(rat(ed|ing)|review(ed)?|order(ed)?|invoice|purchased?|event|transaction|created?|updated?|viewed)"
_ORDER = "order|invoice|basket|receipt|transaction|bill"
_GERMAN_SUFFIX = "(id|nr|nummer)"
_SESSION_NAMES = (
    f"(user|ga|web|browser|context|domain|event)?session({_SUFFIX}|token)",
    "(user)?session|visit(id|key|uuid)",
)
# For each role, patterns in descending order of confidence. They match the result of `normalize_name`.
_NAMES = {
    "user": (
        f"({_USER}|cust){_SUFFIX}|{_USER}|uid|kunden{_GERMAN_SUFFIX}",
        f"({_USER})(name|email)|email|account(id)?",
        *_SESSION_NAMES,
    ),
    "session": _SESSION_NAMES,
    "item": (
        f"({_ITEM}){_SUFFIX}|(?!stock)({_ITEM})|iid|sku|isbn|asin|artikel{_GERMAN_SUFFIX}",
        f"({_ITEM})?title|(?!line)({_ITEM})name|ean|upc|barcode",
        f"({_ITEM}|variant)sku|({_OTHER_ITEM}){_SUFFIX}",
        f"({_ITEM})(name|description)",
    ),
    "rating": (f"({_ITEM}|{_OTHER_ITEM}|user|my|review|star|overall)?(ratings?|score|stars?)(value|outof)?|overall",),
    "time": (f"(unix)?{_EVENT}?(timestamp|date|time|datetime|ts)(utc|ms)?|{_EVENT}(at|on)",),
    "order": (
        f"(order|invoice){_SUFFIX}",
        f"({_ORDER}){_SUFFIX}?|order(name|ref(erence)?)|incrementid"
        f"|(bestell|auftrags|rechnungs|beleg){_GERMAN_SUFFIX}|(no?|id|n[uú]m[ée]ro)?(de)?(commande|pedido)",
    ),
    "quantity": (
        f"({_ITEM}|order)?(quantity|qty)(ordered|sold)?|menge|quantit[éà]|cantidad",
        "units(sold)?|(play|listen|view|click|purchase)?count|plays|listens|playtime|(hours|minutes)(played)?",
    ),
    "event": ("event(type|name)?", "(action|behaviou?r|interaction|activity)(type|name)?|(transaction|feedback)type"),
    "status": (f"({_ORDER}|payment|financial|line(item)?|sale|purchase)?status|({_ORDER}|payment)state",),
    "title": ("title", f"({_ITEM}|{_OTHER_ITEM})(title|name)", "name", f"(?!stock)({_ITEM})", f"({_ITEM})?description"),
}
BASKET_NAMES = f"({_ITEM}|sku)(id|name)?s?|basket|cart"
_ANY_NAME = "|".join(["id", *(pattern for role in _NAMES if role not in HISTORY_ROLES for pattern in _NAMES[role])])
_MAX_FORMATTED_NAMES = 300
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


def normalize_name(name: str) -> str:
    """Return the letters of `name` in lower case."""
    return re.sub(r"[\W\d_]", "", _strip_type_suffix(name))


def _strip_type_suffix(name: str) -> str:
    """Return `name` in lower case without RecBole's type suffix, as in user_id:token."""
    return re.sub(r":(token|float)(_seq)?$", "", name.lower())


def is_named(name: str, role: str, tiers: int | None = None) -> bool:
    """Return whether `name` matches one of the role's patterns, or of the first `tiers` of them."""
    return any(re.fullmatch(pattern, normalize_name(name)) for pattern in _NAMES[role][:tiers])


def count_known_names(row: Sequence[str], options: LoadOptions) -> int:
    """Count the cells of `row` that are usual column names, or that `options` name as columns."""
    option_values = [getattr(options, role) for role in _NAMES]
    option_names = {value.lower() for value in option_values if type(value) is str and not value.isdigit()}
    count = 0
    for cell in row:
        # Digits are not removed here, so that the ids user1 and item1 do not match.
        key = re.sub(r"[\W_]", "", _strip_type_suffix(cell))
        if cell.lower() in option_names or re.fullmatch(_ANY_NAME, key):
            count += 1
    return count


def find_header(head: Sequence[Sequence[str]], options: LoadOptions) -> tuple[int | None, list[str]]:
    """Return the index of the header among the first rows, `head`, or None, and the column names."""
    width, _ = Counter(len(row) for row in head if any(row)).most_common(1)[0]
    may_have_header = options.header is not False
    if options.baskets and options.header is None:
        width = max(map(len, head))
        may_have_header = _has_basket_header(head, options)
    header_index = _find_header_index(head, options) if may_have_header else None
    if header_index is None:
        used_width = max(position for row in head for position, cell in enumerate(row, 1) if cell)
        return None, make_column_names(min(width, used_width))
    return header_index, list(head[header_index])


def _has_basket_header(head: Sequence[Sequence[str]], options: LoadOptions) -> bool:
    """Return whether the first row is a header. An item may be called "book", so one known name is not enough."""
    first_row = [cell for cell in next(row for row in head if any(row)) if cell]
    has_only_basket_names = all(re.fullmatch(BASKET_NAMES, normalize_name(cell)) for cell in first_row)
    has_role_name = any(is_named(cell, role) for cell in first_row for role in ("user", "order", "time"))
    return has_only_basket_names or has_role_name or options.item in first_row


def _find_header_index(head: Sequence[Sequence[str]], options: LoadOptions) -> int | None:
    cell_counts = {index: sum(map(bool, row)) for index, row in enumerate(head) if any(row)}
    max_cell_count = 0
    for index, cell_count in cell_counts.items():
        row = head[index]
        # Only narrower rows, such as a title, may precede a header: others would be data.
        if cell_count > max_cell_count and not NUMBER.fullmatch(row[0]) and count_known_names(row, options) >= 2:
            return index
        max_cell_count = max(max_cell_count, cell_count)
    index = next(index for index, cell_count in cell_counts.items() if cell_count >= min(2, max_cell_count))
    return index if _is_header(head[index], head[index + 1 :], options) else None


def _is_header(row: Sequence[str], later_rows: Sequence[Sequence[str]], options: LoadOptions) -> bool:
    """Return whether `row`, which has too few known names to be certain, is a header."""
    first_cell = row[0]
    # A grid's header may be all numbers, except for its first cell.
    if options.header or options.grid or options.baskets or not first_cell or count_known_names([first_cell], options):
        return True
    is_range = len(row) > 2 and list(row) == [str(index) for index in range(len(row))]
    if is_range and not any(later_row[0] == "0" for later_row in later_rows if later_row):
        raise DataError(
            f"The first row, {format_value(list(row))}, could be data or pandas' column numbers. "
            "Give header=False, or header=True with user=, item= and rating=."
        )
    if any(NUMBER.fullmatch(cell) for cell in row):
        return False
    if count_known_names(row, options) and not re.search(r"\d", "".join(row)):
        return True
    if re.search(r"\d", first_cell):
        return False
    for index, cell in enumerate(row):
        values = [later_row[index] for later_row in later_rows if index < len(later_row) and later_row[index]]
        if cell and values and all(map(NUMBER.fullmatch, values)):
            return True
    return False


def format_names(names: Iterable[str]) -> str:
    """Format column `names` for a message. The limit is high, because the user may need any one of them."""
    short_names = [name[:60] for name in names if name]
    if len(short_names) > _MAX_FORMATTED_NAMES:
        return f"{short_names[:_MAX_FORMATTED_NAMES]} and more"
    return str(short_names)


def resolve_column(table: SourceTable, option_name: str, key: str | int) -> int:
    """Return the index of the column that `key`, a name or a position counted from 1, selects."""
    indices = [index for index, name in enumerate(table.names) if name == key]
    if not indices:
        indices = [index for index, name in enumerate(table.names) if name.lower() == str(key).lower()]
    if isinstance(key, int) or (not indices and key.isdecimal()):
        indices = [int(key) - 1] if 1 <= int(key) <= len(table.names) else []
    if len(indices) != 1:
        problem = "several columns" if indices else "no column"
        raise DataError(
            f"{option_name}={key!r} names {problem} of {table.label}, which has {format_names(table.names)}. "
            "Give one name, or a position counted from 1."
        )
    return indices[0]


def get_name_patterns(table: SourceTable, role: str, kind: Kind, item_name: str) -> list[str]:
    """Return the patterns for a role's column name, in descending order of confidence."""
    patterns = list(_NAMES[role])
    keys = set(map(normalize_name, table.names))
    if kind == "items" and role == "item":
        item_key = normalize_name(item_name)
        same_as_ratings = [re.escape(item_key)] if item_key and f"{item_key}id" not in keys else []
        ids = f"id|({_ITEM}){_SUFFIX}|iid|sku|isbn|asin"
        return [*same_as_ratings, ids, patterns[0], "code|ean|upc|barcode", patterns[2]]
    if role == "user":  # a session is the user only if no other column is, not even an empty one
        return [pattern for pattern in patterns if pattern not in _SESSION_NAMES]
    if role == "order" and "lineitemquantity" in keys:
        patterns.append("name")  # Shopify's column for the order id
    return patterns


def find_named(table: SourceTable, indices: list[int], pattern: str) -> list[int]:
    """Return those of the `indices` whose name matches `pattern`. If product_id matches, product is excluded."""
    keys = {index: normalize_name(table.names[index]) for index in indices}
    matching = {index: key for index, key in keys.items() if re.fullmatch(pattern, key)}
    return [index for index, key in matching.items() if f"{key}id" not in matching.values()]
