"""What all features need of Ray: marks, stored options, shared targets, and the doctor's view."""
