"""The queue that a team shares. Its only database is the storage. `docs/architecture.md` explains the design."""
