- id: serve-ext-check
  name: serve-ext check
  description: Find Ray Serve settings that Ray ignores or rejects.
  entry: serve-ext check --skip-unrelated
  language: python
  types_or: [yaml, json]
  require_serial: true
