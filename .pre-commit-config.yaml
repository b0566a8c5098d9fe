# `pre-commit install` turns these on. They run the pinned tools in .venv, which `make lint` makes.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: imports
        name: imports flow one way
        entry: .venv/bin/lint-imports
        language: system
        files: ^mcore_qwen35/
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^mcore_qwen35/
        pass_filenames: false
