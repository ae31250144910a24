"""Before the app starts: choose between the disk, a snapshot and an empty start."""
