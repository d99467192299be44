"""Everything that runs on Ray: joining a cluster, launching workers on it, and driving a run."""
