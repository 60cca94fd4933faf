"""Selecting a run's sinks and tables from the registry."""

from typing import NamedTuple

from ..config.options import Options
from ..preprocess.model_interface import ModelConfigLike
from ..sources.discovery import InputListing
from ..storage.run_directory import RunDirectory
from .base import ModelInfo, Sink
from .registry import SINKS, TABLES, RunSpec


class OutputPlan(NamedTuple):
    """The outputs of one run. Picklable, for worker processes."""

    sink_classes: list[type[Sink]]
    table_names: list[str]

    @classmethod
    def from_options(cls, options: Options, model_config: ModelConfigLike, listing: InputListing) -> "OutputPlan":
        run = RunSpec(options, model_config, listing)
        sink_classes = [entry.load() for entry in SINKS if entry.is_enabled(run)]
        return cls(sink_classes, [name for name, entry in TABLES.items() if entry.is_enabled(run)])

    @property
    def output_types(self) -> list[str]:
        return [sink.output_type for sink in self.sink_classes] + self.table_names

    def create_directories(self, run_directory: RunDirectory, options: Options, model: ModelInfo) -> None:
        """Create the directories and files that exist even if the run has no results."""
        for sink_class in self.sink_classes:
            sink_class.initialize_directory(run_directory, options, model)
