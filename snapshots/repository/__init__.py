"""restic's repository format, version 2, read and written without restic."""
