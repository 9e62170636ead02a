"""What load and capacity are, and how many replicas they call for."""
