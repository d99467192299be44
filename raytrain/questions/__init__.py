"""Making question-answer pairs from documents, by rules for titles and by a model that writes questions."""
