- id: serve-ext-check
  name: serve-ext check
  description: Find Ray Serve settings that Ray ignores or rejects.
  entry: serve-ext check --skip-unrelated
  language: python
  types_or: [yaml, json]
  require_serial: true
- id: serve-ext-check-python
  name: serve-ext check (Python)
  description: Find Ray Serve settings in Python that Ray ignores or rejects, without running it.
  entry: serve-ext check --skip-unrelated
  language: python
  types: [python]
  require_serial: true
