"""The built-in event types: the names that match each, its funnel stage and its weight."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cfsql.errors import ConfigError
from cfsql.validation import FrozenDict, validate_number

PURCHASE = "purchase"
REFUND = "refund"
NO_SALE = "no sale"
RETURNED_SALE = "returned sale"
# With the quantity 0, an event of these types applies to all of its item in its order.
ORDER_CANCELLING_TYPES = (REFUND, NO_SALE, RETURNED_SALE)
# Removed from an event name before it is matched, so that "Product Viewed" and "view_item" are both views.
IGNORED_NAME_PATTERN = r"[ _.:/-]|product|item|page|details?"
PURCHASE_STAGE = "purchase"
INTENT_STAGE = "intent"
VIEW_STAGE = "view"
FUNNEL_STAGES = (PURCHASE_STAGE, INTENT_STAGE, VIEW_STAGE)
# The stage of a dislike, which reverses all three others.
REJECTION_STAGE = "rejection"

# A line whose order status rules out a sale is stored as an event whose name is this prefix and the status.
NO_SALE_PREFIX = "no sale: "
IGNORED_STATUS_PATTERN = r"^wc-|[ _.:/-]|order|payment|transaction|status"
RETURNED_STATUSES = (
    "(fully)?(refund(ed)?|return(ed)?)|charge(d)?back"
    "|(rück)?erstattet|retourniert|rembours[ée]e?|rimborsato|reembolsad[oa]|terugbetaald"
)
_FAILED = "fail(ed|ure)?|declined|denied|rejected|void(ed)?|expired|abandoned|fraud(ulent)?"
NO_SALE_STATUSES = (
    f"{RETURNED_STATUSES}|{_FAILED}|cancel.*|.*cancell?ed|error|(checkout)?draft|(in)?cart|deleted|trash|test|unavailable"
    "|fehlgeschlagen|[ée]chou[ée]e?|storniert|annul[ée]e?|annullato|anulad[oa]|geannuleerd"
)
# These only identify a column of statuses. Any status that is not among NO_SALE_STATUSES is a sale.
SALE_STATUSES = (
    "completed?|paid|shipped|delivered|(un)?fulfilled|processing|pending|confirmed|approved|authori[sz]ed|invoiced"
    "|success(ful)?|succeeded|onhold|partially.*"
)


class EventType(NamedTuple):
    """`pattern` matches its names. A reversal cancels an event of the same `stage`. The `weight` 0 is ignored."""

    pattern: str
    stage: str
    weight: float
    is_reversal: bool = False


_BASKET = "(shopping)?(cart|basket|bag)"
_LIST = "wish(list)?|watchlist|favou?rites?"
_SALE = "purchases?|orders?|transactions?|sales?|payments?"
_COMPLETED = "placed?|completed?|confirmed|made|received|paid|success(ful)?|succeeded"
_REVERSED = "refund(ed|s)?|return(ed|s)?|cancel(l?ed|l?ation)?"
EVENT_TYPES = {
    PURCHASE: EventType(
        f"({_COMPLETED})?({_SALE})({_COMPLETED})?|({_COMPLETED})checkout|checkout({_COMPLETED})"
        "|purchased|ordered|buy|bought|sold|paid|pay",
        PURCHASE_STAGE,
        5,
    ),
    REFUND: EventType(f"({_SALE})?({_REVERSED})({_SALE})?|chargeback|creditnote", PURCHASE_STAGE, 5, is_reversal=True),
    RETURNED_SALE: EventType(f"nosale.*({RETURNED_STATUSES}).*", PURCHASE_STAGE, 0, is_reversal=True),
    NO_SALE: EventType(f"nosale.*|({_SALE}|checkout)?({_FAILED})({_SALE})?", PURCHASE_STAGE, 0),
    "cart": EventType(f"(add(ed)?(to|2)?)?{_BASKET}(add(ed)?)?|add(ed)?|(begin)?checkout(started)?", INTENT_STAGE, 3),
    "wishlist": EventType(
        f"(add(ed)?(to)?)?({_LIST})(add(ed)?)?|fav|liked?|saved?|bookmark(ed)?|thumbs?up|upvoted?", INTENT_STAGE, 2
    ),
    "remove": EventType(
        f"({_BASKET}|{_LIST})?(removed?|deleted?)((from)?({_BASKET}|{_LIST}))?|un(liked?|favou?rited?|saved?)",
        INTENT_STAGE,
        3,
        is_reversal=True,
    ),
    "view": EventType("view(ed|s)?|pv|visit(ed)?|browsed?|seen", VIEW_STAGE, 1),
    "click": EventType("click(ed|s)?|select(ed)?|tap(ped)?", VIEW_STAGE, 1),
    "impression": EventType(
        ".*(impressions?|shown)|show|display(ed)?|expos(ed?|ure)|served|skip(ped)?"
        "|view(list|promotion)|(list|promotion)view(ed)?",
        VIEW_STAGE,
        0,
    ),
    "dislike": EventType(
        "dislike[ds]?|thumbs?down|downvoted?|notinterested|hide|hidden|dismiss(ed)?|block(ed)?|hated?",
        REJECTION_STAGE,
        2,
        is_reversal=True,
    ),
}


class RelativeWeights(NamedTuple):
    """Event weights as multiples of a purchase's: for names in `event_weights`, for built-in types, and for others."""

    by_name: dict[str, float]
    by_type: dict[str, float]
    default: float


def validate_event_weights(name: str, value: Any) -> FrozenDict | None:
    """Return the weights by lower-case event name, in sorted order, or None if there are none."""
    if value is None:
        return None
    if not (isinstance(value, Mapping) and all(isinstance(event, str) and event.strip() for event in value)):
        raise ConfigError(f"{name}={value!r} does not name events. Write it like {{'view': 1, 'purchase': 5}}.")
    weights = {
        event.strip().lower(): validate_number(f"{name}[{event!r}]", weight, 0, 10**9, integer=False)
        for event, weight in value.items()
    }
    return FrozenDict(sorted(weights.items())) or None


def find_event_type(name: str) -> str | None:
    """Return the key in `EVENT_TYPES` that matches `name`. SQL matches stored names by the same patterns."""
    normalized_name = re.sub(IGNORED_NAME_PATTERN, "", name)
    for key, event_type in EVENT_TYPES.items():
        if re.fullmatch(event_type.pattern, normalized_name):
            return key
    return None


def get_relative_weights(event_weights: Mapping[str, float] | None) -> RelativeWeights:
    """Scale the weights so that a purchase has 1. An unknown event gets the lowest weight above 0."""
    event_weights = event_weights or {}
    built_in_unit = EVENT_TYPES[PURCHASE].weight
    purchase_weights = [weight for name, weight in event_weights.items() if find_event_type(name) == PURCHASE]
    unit = event_weights.get(PURCHASE) or max(purchase_weights, default=0) or built_in_unit
    by_name = {name: weight / unit for name, weight in event_weights.items()}
    by_type = {key: by_name.get(key, event_type.weight / built_in_unit) for key, event_type in EVENT_TYPES.items()}
    default = min(weight for weight in (1, *by_name.values(), *by_type.values()) if weight)
    return RelativeWeights(by_name, by_type, default)
