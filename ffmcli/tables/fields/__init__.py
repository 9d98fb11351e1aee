"""The field types. Each holds its Arrow, single-row and ONNX encoders and its serialization."""
