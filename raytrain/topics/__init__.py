"""Finding the topics of a collection of documents, with no seed words."""
