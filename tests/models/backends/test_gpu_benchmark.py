"""`python -m benchmarks.gpu`, on the CPU."""

import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import gpu, gpu_stages
from tests import checkpoints


def test_benchmark_runs_without_peers_or_reference_data(monkeypatch, capsys, caplog):
    caplog.set_level("INFO", "lookonce")  # restores the level afterwards
    torch.manual_seed(0)
    network = checkpoints.build_anchor_free_model(stride=32)
    network.model[-1].cv2[0][0].bias.data[:], network.model[-1].cv3[0][0].bias.data[:] = 0.4, 3
    network.model[-1].cv2[0][0].weight.data[:] = 0  # a confident box inside each cell
    weights = checkpoints.save_checkpoint(network, "m.pt")
    monkeypatch.setattr(sys, "argv", ["gpu", "--device", "cpu", "--scale", "0.0005", "--no-half", "--weights", weights])
    assert gpu.main() == 0
    output = capsys.readouterr().out
    assert re.search(r": ([1-9]\d*) of \1 boxes", output) and output.count("photos a second") == 4
    assert "The limit is" in output


def test_shifted_box_is_not_counted_as_match():
    def make_results(left):
        boxes = np.array([[left, 0, 50, 50], [60, 60, 90, 90]])
        return [SimpleNamespace(xyxy=boxes, class_id=np.zeros(2), confidence=np.array([0.9, 0.8]))]

    assert [gpu_stages.count_matching_boxes(make_results(0), make_results(left)) for left in (1, 9)] == [(4, 4), (2, 4)]


@pytest.mark.parametrize(
    ("rates", "stage"),
    [((900, 800, 500), "the device"), ((900, 800, 5000), "decoding"), ((9000, 800, 900), "the host")],
)
def test_find_bottleneck_returns_slowest_stage(rates, stage):
    assert gpu_stages.find_bottleneck(*rates) == stage
