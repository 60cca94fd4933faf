"""The calibration subprocess of openvino_int8.py.

Its argument is a directory with network.xml, float.json and the samples 0.npz, 1.npz and so on. It prints a line for
each sample that it loads, and then writes ranges.json.

NNCF imports torch if installed, which takes longer than calibration, and it also prints and configures logging. A
separate process can block that import and redirect the output.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np


def main(directory: Path) -> None:
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")  # without these, both report usage
    sys.modules.update(dict.fromkeys(("torch", "onnx")))  # type: ignore[arg-type]
    progress_stream, sys.stdout = sys.stdout, sys.stderr
    import nncf
    import openvino

    def load_sample(sample_index: int) -> dict[str, Any]:
        progress_stream.write("\n")
        progress_stream.flush()
        return dict(np.load(directory / f"{sample_index}.npz"))

    sample_count = len(list(directory.glob("*.npz")))
    quantized = nncf.quantize(
        openvino.Core().read_model(directory / "network.xml"),
        nncf.Dataset(range(sample_count), load_sample),
        preset=nncf.QuantizationPreset.MIXED,  # SiLU's output range is asymmetric
        subset_size=sample_count,
        ignored_scope=nncf.IgnoredScope(names=json.loads((directory / "float.json").read_bytes()), validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
    )
    ranges = []
    for layer in quantized.get_ordered_ops():
        if layer.get_type_name() == "FakeQuantize":
            consumers = [
                (port.get_node().get_friendly_name(), port.get_index()) for port in layer.output(0).get_target_inputs()
            ]
            low, high = (layer.input_value(port).get_node().data.ravel().tolist() for port in (1, 2))
            ranges.append((consumers, low, high))
    (directory / "ranges.json").write_text(json.dumps(ranges))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
