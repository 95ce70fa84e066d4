site_name: pyruntime
site_dir: build/site
use_directory_urls: false  # so that the site can be read from disk

hooks: [docs/hooks/project_links.py, docs/hooks/reference.py]
exclude_docs: /hooks/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.tabs, navigation.sections]

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Start:
          - how-to/serving.md
          - how-to/migrating.md
          - how-to/check.md
      - Set up models:
          - how-to/batching.md
          - how-to/sequences.md
          - how-to/warmup.md
          - how-to/response-cache.md
          - how-to/config-api.md
      - Pick a backend:
          - how-to/python-models.md
          - how-to/streams-and-calls.md
          - how-to/onnx.md
          - how-to/pytorch.md
          - how-to/sklearn-xgboost-tensorflow.md
          - how-to/huggingface.md
          - how-to/mlserver.md
          - how-to/tensorrt.md
          - how-to/backends.md
          - how-to/gpu.md
      - Join models:
          - how-to/ensembles.md
          - how-to/graphs.md
          - how-to/kserve.md
          - how-to/remote-steps.md
          - how-to/seldon.md
          - how-to/kafka.md
      - Call models:
          - how-to/shared-memory.md
          - how-to/classification.md
          - how-to/generate.md
          - how-to/embedding.md
      - Look inside:
          - how-to/ui.md
          - how-to/observability.md
          - how-to/verify.md
      - Run in production:
          - how-to/model-control.md
          - how-to/faults.md
          - how-to/overload.md
          - how-to/access.md
          - how-to/deploying.md
          - how-to/scaling.md
          - how-to/cloud-platforms.md
  - Reference:
      - Server:
          - reference/flags.md
          - reference/metrics.md
          - reference/protocols.md
          - reference/limits.md
          - reference/compatibility.md
      - Models:
          - reference/model-repository.md
          - reference/config-fields.md
          - reference/config-api.md
          - reference/sequences.md
          - reference/python-api.md
          - reference/backends.md
          - reference/placement.md
          - reference/huggingface.md
          - reference/gpu.md
      - Graphs:
          - reference/manifests.md
          - reference/inference-graphs.md
          - reference/seldon-pipelines.md
          - reference/kafka.md
  - Design:
      - design/architecture.md
      - design/decisions.md
      - design/performance.md
      - design/testing.md
