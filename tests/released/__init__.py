"""Pins what release 2ad0b2b offered in public, and opens the files that it wrote.

Everything in `fixtures/` was written by that commit, through `record.py`. Never edit a fixture or record it
again with later code: a failure here means that a user's program or file would stop working.
"""

from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
