site_name: hlocall
site_description: Call a StableHLO module as an ordinary JAX function.
strict: true
use_directory_urls: false # The built pages then open from disk too.
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  ruff.toml
  __pycache__/
watch: [hlocall, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  palette: { primary: blue grey, accent: deep orange }
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra_css: [style.css]
extra: { generator: false }

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            members_order: source
            separate_signature: true
            line_length: 90
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start here:
      - Install and first call: index.md
      - Weights and names: weights.md
      - Gradients: gradients.md
      - Saving and sharing: saving.md
  - Guides by producer:
      - PyTorch: pytorch.md
      - Julia and Reactant: julia.md
      - TensorFlow and Keras: tensorflow.md
      - JAX: jax.md
      - ONNX and other exporters: other-producers.md
  - Training:
      - Optax, Flax and Equinox: training.md
      - Memory and float types: memory.md
      - Training at scale: scale.md
  - Reference:
      - API: api.md
      - Command line: command-line.md
      - What loads: sources.md
      - Types, sizes and randomness: calls.md
      - Pullbacks: pullbacks.md
      - Derivatives of the ops: derivatives.md
      - Linear algebra: linear-algebra.md
      - Custom lowerings: lowerings.md
      - Quantized modules: quantization.md
      - Devices and meshes: devices.md
      - JAX's tools: jax-tools.md
      - Supported ops: ops.md
      - What the ops compute: semantics.md
      - Limits and safety: reliability.md
      - Measurements: performance.md
      - Changelog: CHANGELOG.md
  - For contributors:
      - Contributing: CONTRIBUTING.md
      - Architecture: architecture.md
      - Adding an op or a pass: extending.md
      - Tuning: tuning.md
      - Testing: testing.md
