"""Autoscaling's hooks in routers, replicas and the controller."""
