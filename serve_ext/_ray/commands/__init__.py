"""What the `serve-ext` command needs of Ray."""
