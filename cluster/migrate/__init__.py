"""`migrate`: bringing a running workload's claims or emptyDirs under protection."""
