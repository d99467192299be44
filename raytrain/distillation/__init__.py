"""The teacher of a distilled model: checking it, storing it and labelling texts with it."""
