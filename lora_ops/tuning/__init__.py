"""Which strategy a call gets, and with which configs."""
