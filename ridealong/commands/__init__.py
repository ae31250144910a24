"""The commands and their help. Each imports its work when it runs, to start fast."""
