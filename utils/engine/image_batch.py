"""Decoded images on the host or on a device."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ..postprocess.views import View, preprocess_views
from ..preprocess.letterbox import PADDING_VALUE
from ..preprocess.model_interface import AcceleratorLike


class ImageBatch(NamedTuple):
    """Whole images of any sizes: (height, width, 3) uint8 BGR arrays, or (3, height, width) uint8 RGB tensors."""

    images: Sequence[Any]
    accelerator: AcceleratorLike | None = None  # of the device that holds the tensors; None on the host

    @property
    def color_order(self) -> Literal["BGR", "RGB"]:
        return "RGB" if self.accelerator else "BGR"

    def letterbox(self, views: Sequence[View]) -> Any:
        """Return one view of each image as the (n, height, width, 3) uint8 RGB model input, on the images' device.

        All `views` must have one padded size. On a device they must satisfy `can_letterbox_on_device`.
        """
        if self.accelerator is None:
            return preprocess_views(views, self.images)
        placements = [(view.letterbox.resized_size, view.letterbox.margins) for view in views]
        return self.accelerator.letterbox(self.images, placements, views[0].letterbox.padded_size, PADDING_VALUE)

    def to_host(self) -> "ImageBatch":
        return ImageBatch(self.accelerator.download_images(self.images)) if self.accelerator else self


def can_letterbox_on_device(views: Sequence[View]) -> bool:
    """Return whether `views` is a single full-image view with plain bilinear resizing."""
    return len(views) == 1 and not (views[0].letterbox.antialias or views[0].letterbox.crop_window)
