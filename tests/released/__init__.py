"""Pins what the releases offered in public, and opens the files that each of them wrote.

`fixtures/` has a folder for each of 0.1.0 (commit 2ad0b2b), 0.2.0 (7875f75) and 0.3.0, whose own code wrote
everything in it. Checkpoints and `interface.json` begin with 0.2.0. Never edit a fixture or write it again
with later code: a failure here means that a user's program or file would stop working.
"""

from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
RELEASES = ("0.1.0", "0.2.0", "0.3.0")
