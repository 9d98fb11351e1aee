"""The graph builder and the string operations that the ONNX encoders use."""
