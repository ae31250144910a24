"""`ridealong controller`. docs/controller.md says what it does, and docs/architecture.md how."""
