import pytest
import torch

from tests.models.backends import fakes


@pytest.fixture
def graph_replays(monkeypatch):
    """A list that gets an entry for each replay of a real or fake CUDA graph."""
    replays = []
    for graph_class in (torch.cuda.CUDAGraph, fakes.FakeCudaGraph):
        monkeypatch.setattr(
            graph_class, "replay", lambda graph, replay=graph_class.replay: replays.append(1) or replay(graph)
        )
    return replays
