"""The keyword options of the calls that return lists."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from cfsql.ids import Id

if TYPE_CHECKING:
    import pandas as pd

# Items for each user: a dict, a frame of `user_id, item_id`, or a file of pairs.
ItemsByUser: TypeAlias = "Mapping[Any, Iterable[Id]] | pd.DataFrame | os.PathLike[str]"


class ListOptions(TypedDict, total=False):
    """The options of the calls that return or export lists. `docs/rules.md` defines each."""

    allow: Iterable[Id] | ItemsByUser | None
    exclude: Iterable[Id] | ItemsByUser | None
    recent: Iterable[Id] | ItemsByUser | None
    where: str | Mapping[str, object] | None
    repeats: bool | None
    because: bool | None
    max_per: Mapping[str, int] | None
    boost: str | None
    exclude_seen_by: str | Iterable[str] | None
    match_on: str | Iterable[str] | None
    skip: int | None
    columns: Iterable[str] | None
