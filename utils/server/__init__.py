"""`--web`: the dashboard, and metrics for Prometheus."""
