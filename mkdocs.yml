site_name: jaxprob
theme: material
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences, pymdownx.highlight]
hooks: [docs/site_hooks.py]
plugins:
  - search
  - mkdocs-jupyter: {include: ["*.ipynb"], cache: false}
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference_hooks.py]
            show_root_heading: true
            show_source: false
            show_bases: false
            filters: ["!^_"]
            inherited_members: false
            docstring_options: {warn_missing_types: false}
nav:
  - index.md
  - Models: [fitting.md, fixed.md, inference.md, clustering.md, covariates.md, counts.md, uncertainty.md, imputation.md, classes.md, tables.md, factors.md, sources.md, kde.md, chains.md, hmm.md, series.md, montecarlo.md]
  - Scale: [batches.md, streams.md, devices.md, gradients.md]
  - Tools: [adding-a-family.md, scikit-learn.md, summaries.md, plots.md, saving.md]
  - Look-up: [support.md, limits.md, benchmarks.md, reference.md]
  - Notebooks: [notebooks/1-mixtures.ipynb, notebooks/2-gaps-and-labels.ipynb, notebooks/3-digits.ipynb, notebooks/4-sources.ipynb, notebooks/5-rain-and-games.ipynb, notebooks/6-batch-experiments.ipynb, notebooks/7-regimes.ipynb, notebooks/8-training.ipynb, notebooks/9-time-series.ipynb]
  - Inside: [architecture.md, methods.md]
