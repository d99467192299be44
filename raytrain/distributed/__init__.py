"""The protocol by which workers form groups, exchange gradients and survive failures. Nothing here imports Ray."""
