"""`--save-geojson`: detections in WGS 84."""
