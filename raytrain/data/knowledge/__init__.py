"""What a task may know besides its records: a dictionary of concepts, or a graph."""
