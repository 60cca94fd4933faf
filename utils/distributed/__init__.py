"""Sharding inputs across GPU processes and Ray workers."""
