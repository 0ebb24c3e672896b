site_name: jaxprob
theme: material
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences, pymdownx.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_examples.py]
            show_root_heading: true
            show_source: false
            show_bases: false
            filters: ["!^_"]
            inherited_members: false
            docstring_options: {warn_missing_types: false}
nav:
  - index.md
  - Models: [fitting.md, inference.md, clustering.md, covariates.md, uncertainty.md, tables.md, factors.md, sources.md, kde.md, chains.md, hmm.md, montecarlo.md]
  - Scale: [batches.md, streams.md, devices.md, gradients.md]
  - Tools: [adding-a-family.md, scikit-learn.md, summaries.md, plots.md, saving.md]
  - Look-up: [support.md, limits.md, benchmarks.md, reference.md]
  - architecture.md
