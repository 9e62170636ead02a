"""`serve-ext dashboard`: what to watch in production, for Grafana and for Prometheus."""
