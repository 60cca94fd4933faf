"""IoU, NMS and the detection filter, on plain arrays."""
