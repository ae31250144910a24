"""Kubernetes: adding ridealong to a workload, and moving its pods safely."""
