"""Keeping a history small and sound, while commits go on."""
