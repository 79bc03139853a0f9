"""Directories of the checkout."""

from pathlib import Path

ROOT = Path(__file__).parents[2]


REFERENCE = ROOT / "tests" / "reference"
