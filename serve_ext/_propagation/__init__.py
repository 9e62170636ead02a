"""Brings the plugin to every process that serves an app which imported it."""
