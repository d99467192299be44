"""Workers on Ray: who is in the group, how they talk, and where they run."""
