site_name: fedprompt
site_dir: build/docs
use_directory_urls: false # So that it opens from a folder, with no server.
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from a third party.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - index.md
      - lead.md
      - hospital.md
      - researcher.md
  - Tutorials:
      - tutorial.md
      - tutorial-hospitals.md
      - radiology.md
      - pathology.md
  - Data:
      - data.md
      - label-tables.md
      - images.md
      - pacs.md
      - public-data.md
  - Studies:
      - settings.md
      - methods.md
      - backbones.md
      - codebooks.md
      - comparing.md
      - results.md
      - performance.md
  - Models:
      - report.md
      - evidence.md
      - heat-maps.md
      - onnx.md
      - run-folder.md
  - Protection:
      - data-protection.md
      - policy-and-audit.md
      - masking.md
      - privacy.md
      - robust-averaging.md
  - Running a federation:
      - deployment.md
      - survey.md
      - console.md
      - services.md
      - containers.md
      - monitoring.md
  - Programming:
      - commands.md
      - python.md
      - extending.md
      - architecture.md
