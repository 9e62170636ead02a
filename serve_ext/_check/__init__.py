"""`serve-ext check`: finds the settings that Ray ignores or rejects."""
