"""What `raytrain doctor` runs on the nodes of a cluster."""
