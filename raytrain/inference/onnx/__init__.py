"""Converting a model to ONNX, quantizing it and running it."""
