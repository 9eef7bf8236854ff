site_name: shardparity
site_description: A conformance suite that proves a parallelized model is still the same model
site_dir: build/site
# So that the built site also opens from a folder, with no server.
use_directory_urls: false

theme:
  name: readthedocs
  # It would be fetched from a CDN.
  highlightjs: false

extra_css: [site.css]

markdown_extensions:
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - audit.md
      - parallelizers.md
      - hardware.md
      - large-models.md
      - ci.md
  - Background:
      - verdict.md
      - alternatives.md
  - Reference:
      - Commands: cli.md
      - Config: config.md
      - Python API: api.md
      - checks.md
      - calls.md
      - models.md
      - splits.md
      - diagnosis.md
      - failures.md
      - run-file.md
  - Results:
      - selftest.md
      - measurements.md
      - coverage.md
      - transformers-faults.md
  - Contributing:
      - development.md
