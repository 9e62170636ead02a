"""`serve-ext doctor`: what limits each deployment of a running cluster."""
