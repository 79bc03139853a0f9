"""Model settings, presets, similarities and event types. Nothing here builds a query."""
