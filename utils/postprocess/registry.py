"""The handler of each task."""

from ..core.types import Task
from . import classify, obb, panoptic, pose, segment
from .task_handler import TaskHandler

TASK_HANDLERS: dict[Task, TaskHandler] = {
    "detect": TaskHandler(label_order="ascending"),  # as YOLOv5's detect.py writes them
    "segment": segment.HANDLER,
    "pose": pose.HANDLER,
    "obb": obb.HANDLER,
    "classify": classify.HANDLER,
    "panoptic": panoptic.HANDLER,
}
