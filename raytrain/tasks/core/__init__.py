"""The `Task` interface, and the parts that several tasks share."""
