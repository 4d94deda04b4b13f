repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: python run.py lint
        language: system
        pass_filenames: false
        types: [python]
