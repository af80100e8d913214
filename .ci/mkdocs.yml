# mkdocs serve -f .ci/mkdocs.yml
site_name: lora-ops
docs_dir: ../docs
site_dir: ../build/site
strict: true

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Overview: index.md
  - Hugging Face models:
      - pool.md
      - adapters.md
      - batching.md
      - embeddings.md
      - diffusers.md
      - training.md
      - preferences.md
  - Your own layers:
      - ops.md
      - moe.md
      - four-bit.md
      - parallel.md
  - Serving engines:
      - vllm.md
      - sglang.md
  - API reference: api.md
  - Speed:
      - performance.md
      - tuning.md
      - bench.md
  - Internals:
      - routing.md
      - kernels.md
      - development.md

validation:
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            show_source: false
