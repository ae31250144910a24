"""Adding ridealong to a workload. Pure: objects in, objects out."""
