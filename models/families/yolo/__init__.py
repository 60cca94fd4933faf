"""YOLOv5 and anchor-free Ultralytics networks, rebuilt from their pickled modules."""
