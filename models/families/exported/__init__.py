"""Exported models: ONNX, OpenVINO and TorchScript."""
