"""Which names a cluster uses, for `names` and `destroy`."""
