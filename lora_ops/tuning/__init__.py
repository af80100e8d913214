"""Which launches a call gets, and with which tiles."""
