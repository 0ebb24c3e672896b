site_name: jaxprob
theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, toc.integrate, content.code.copy]
extra_css: [site.css]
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
  - Start: [index.md, tutorial.md, families.md, scikit-learn.md]
  - Models: [clustering.md, classes.md, counts.md, covariates.md, factors.md, sources.md, kde.md, chains.md, hmm.md, series.md, montecarlo.md, adding-a-family.md]
  - Tasks: [tables.md, fitting.md, inference.md, summaries.md, uncertainty.md, imputation.md, plots.md, fixed.md, saving.md]
  - Scale: [batches.md, streams.md, devices.md, gradients.md]
  - Look-up: [glossary.md, warnings.md, support.md, limits.md, benchmarks.md, reference.md]
  - Notebooks: [notebooks/1-mixtures.ipynb, notebooks/2-gaps-and-labels.ipynb, notebooks/3-digits.ipynb, notebooks/4-sources.ipynb, notebooks/5-rain-and-games.ipynb, notebooks/6-batch-experiments.ipynb, notebooks/7-regimes.ipynb, notebooks/8-training.ipynb, notebooks/9-time-series.ipynb]
  - Inside: [architecture.md, methods.md]
