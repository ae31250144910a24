"""The native engine, and the restore that both engines use. docs/architecture.md explains them."""
