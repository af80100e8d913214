"""Pins what the last release offered in public, and opens the files that each release wrote.

`fixtures/` has a folder for each release, whose own code wrote everything in it: 0.1.0 is commit 2ad0b2b, and
0.2.0 is 7875f75. Never edit a fixture or write it again with later code: a failure here means that a user's
program or file would stop working.
"""

from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
RELEASES = ("0.1.0", "0.2.0")
