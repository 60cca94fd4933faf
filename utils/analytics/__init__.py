"""Regions, tracking, line crossings, events, motion detection and anonymization."""
