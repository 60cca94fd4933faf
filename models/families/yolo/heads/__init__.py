"""The last layer of a YOLO network, which determines its task. registry.py lists the heads."""
