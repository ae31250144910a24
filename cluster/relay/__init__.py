"""Running a command where the store can be reached: `--pod` and `--claim`."""
