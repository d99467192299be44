"""An engine holds the model and its optimizer, and turns gradients into updates. `base.py` has the interface."""
