site_name: airflow-provider-xtrain
strict: true
use_directory_urls: false  # so that site/index.html opens without a server
exclude_docs: generator/

theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from another host

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Train:
      - first-dag.md
      - scripts.md
      - ray-programs.md
      - loop.md
      - sweeps.md
      - data.md
      - pipelines.md
      - testing.md
      - migrating.md
  - Operate:
      - training-tab.md
      - retries.md
      - checkpoints.md
      - hangs.md
      - lifecycle.md
      - cli.md
      - troubleshooting.md
  - Deploy:
      - deployment.md
      - kuberay.md
      - fast-starts.md
  - Look up:
      - reference.md
      - commands.md
      - promise.md
      - performance.md
      - format.md
      - contributing.md
