site_name: hf_quzo
theme: readthedocs
nav:
  - index.md
  - Tutorials:
      - tutorial-gguf.md
      - tutorial-csv.md
      - tutorial-chats.md
      - tutorial-trainer.md
      - tutorial-lora-hub.md
      - tutorial-estimator.md
      - tutorial-cbp.md
  - Reference:
      - cli.md
      - data.md
      - gguf.md
      - rewards.md
      - config.md
      - api.md
      - formats.md
      - blackbox.md
  - Background:
      - method.md
      - qrge.md
      - architecture.md
      - benchmarks.md
validation:
  links:
    not_found: info # some lead to the repository's other folders; tests/test_docs.py follows them all
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
