"""Planish beside ONNX Runtime and OpenVINO, on real networks. Run `python -m benchmarks --help`."""

import os

# ONNX Runtime reads this once, when it is imported; child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
