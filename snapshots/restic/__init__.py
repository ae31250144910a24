"""The restic engine: stock restic, run as a transaction behind our own gateway."""
