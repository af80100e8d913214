# The linters of .ci/run. With the lint extra in .venv, `.venv/bin/pre-commit install` turns them on.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(lora_ops|fake_impls)/|^pyproject\.toml$
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports --no-cache
        language: system
        files: ^(lora_ops|fake_impls)/|^pyproject\.toml$
        pass_filenames: false
