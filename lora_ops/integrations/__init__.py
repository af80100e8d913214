"""lora-ops inside other libraries. None of them is imported from here."""
