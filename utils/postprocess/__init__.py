"""Converting a model's predictions to detections, with a module for each task."""
