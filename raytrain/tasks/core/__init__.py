"""The `Task` interface, its opt-in capabilities, and the parts that several tasks share."""
