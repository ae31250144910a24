"""`mirror`: a second copy of whole histories, which trusts nothing about its source."""
