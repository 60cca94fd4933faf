"""Darknet's YOLOv3 and YOLOv4: a `.weights` file of raw floats, which the `.cfg` beside it describes."""
