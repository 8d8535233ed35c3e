site_name: fedprompt
site_dir: build/docs
use_directory_urls: false # So that it opens from a folder, with no server.
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from a third party.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorials/simulation.md
      - tutorials/hospitals.md
      - tutorials/radiology.md
      - tutorials/pathology.md
  - Guides:
      - guides/data.md
      - guides/label-tables.md
      - guides/images.md
      - guides/pacs.md
      - guides/backbones.md
      - guides/comparing.md
      - guides/evidence.md
      - guides/heat-maps.md
      - guides/onnx.md
      - guides/deployment.md
      - guides/survey.md
      - guides/console.md
      - guides/containers.md
      - guides/monitoring.md
      - guides/policy-and-audit.md
      - guides/extending.md
      - guides/secure-aggregation.md
      - guides/differential-privacy.md
  - Reference:
      - reference/settings.md
      - reference/policy.md
      - reference/commands.md
      - reference/python.md
      - reference/run-folder.md
  - Background:
      - background/methods.md
      - background/results.md
      - background/performance.md
      - background/data-protection.md
      - background/architecture.md
