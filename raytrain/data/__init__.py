"""Files to records to token shards, and the batch of a step."""
