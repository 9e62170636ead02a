"""The controller's policy, which scales on what replicas measure."""
