"""`serve-ext compare`: one app and one load, with and without the plugin."""
