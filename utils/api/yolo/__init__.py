"""`from lookonce import YOLO`: a `Detector` behind the inference interface of the ultralytics package."""
