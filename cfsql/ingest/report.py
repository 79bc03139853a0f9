"""The report that a load returns."""

from __future__ import annotations

from dataclasses import dataclass, field

from cfsql.ingest.columns import format_names


@dataclass(frozen=True)
class Skip:
    """The rows skipped for one reason. Each example gives a row's location and its cells."""

    reason: str
    rows: int
    examples: list[str]


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """The result of a load. Each row counts once: as added, updated, unchanged, a repeat, a guest's or skipped."""

    kind: str
    added: int = 0
    updated: int = 0
    unchanged: int = 0
    repeats: int = 0
    guests: int = 0  # rows with no user, but with an order or a session
    skipped: int = 0
    removed: int = 0  # rows that a saved source no longer has
    events: int = 0  # lines that are new in cf_events
    removed_events: int = 0
    corrected: int = 0  # stored order lines that a line of this load replaced
    no_sales: int = 0  # lines whose order status rules out a sale
    columns: dict[str, str] = field(default_factory=dict)  # role -> the source's column
    unused_columns: list[str] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rated_items: int | None = None
    matched_items: int | None = None  # the rated items that have a catalogue row

    @property
    def changed(self) -> bool:
        return bool(self.added or self.updated or self.removed or self.events or self.removed_events)

    def __str__(self) -> str:
        counts = [f"{self.added:,} added", f"{self.updated:,} updated"]
        optional_counts = {
            "unchanged": self.unchanged,
            "repeated": self.repeats,
            "anonymous" if "session" in self.columns else "in guests' orders": self.guests,
            "skipped": self.skipped,
            "removed": self.removed,
        }
        counts += [f"{count:,} {label}" for label, count in optional_counts.items() if count]
        lines = [f"{self.kind.capitalize()}: {', '.join(counts)}."]
        if self.events or self.removed_events:
            event_counts = [f"{self.events:,} added"]
            if self.corrected:
                event_counts.append(f"{self.corrected:,} corrected")
            if self.removed_events:
                event_counts.append(f"{self.removed_events:,} removed")
            lines.append(f"Events: {', '.join(event_counts)}.")
        if self.columns:
            assignments = ", ".join(f"{role} = {name!r}" for role, name in self.columns.items())
            lines.append(f"Columns: {assignments}.")
        if self.unused_columns:
            lines.append(f"Not used: {format_names(self.unused_columns)}.")
        for skip in self.skips:
            lines.append(f"Skipped {skip.rows:,}: {skip.reason}.")
            lines.extend(f"  {example}" for example in skip.examples)
        if self.rated_items:
            lines.append(f"{self.matched_items:,} of {self.rated_items:,} rated items are in the catalogue.")
            if not self.matched_items:
                lines.append("If another of its columns has the ratings' ids, name that with item=.")
        return "\n".join(lines + self.notes)
