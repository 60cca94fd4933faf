"""Threads, batching, ordered maps, CPU limits and signals. Independent of images and detections."""
