"""One model out of several that were fine-tuned from one base."""
