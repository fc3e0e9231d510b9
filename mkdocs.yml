site_name: opcheck
theme:
  name: material
  font: false
  features: [navigation.sections, toc.integrate, content.code.copy]
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, toc: {permalink: true}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            heading_level: 3
            members: false
            docstring_section_style: list
nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - guides/kernel.md
      - guides/library.md
      - guides/model.md
      - guides/generated-kernels.md
      - guides/sparse-model.md
  - Reference:
      - reference/api.md
      - reference/checks.md
      - reference/inference.md
      - reference/tolerance.md
      - reference/specs.md
      - reference/pytest.md
      - reference/configuration.md
      - reference/reports.md
      - reference/workers.md
      - reference/subclasses.md
      - reference/sweep.md
  - Sparse operators:
      - sparse/semi-structured.md
      - sparse/models.md
      - sparse/calibration.md
      - sparse/float8.md
      - sparse/bmm.md
      - sparse/block-sparse.md
      - sparse/conversions.md
      - sparse/kernels.md
  - The project:
      - benchmarks.md
      - faults-found.md
      - architecture.md
