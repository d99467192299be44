"""Work on a corpus that trains no model: choosing its documents, and making a vocabulary for it."""
