"""A real two-node Kubernetes in namespaces of this machine. docs/cluster-tests.md explains it."""
