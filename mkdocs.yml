site_name: Ladle
site_description: A training-data loader that can be steered while it runs.
site_dir: build/site
strict: true
exclude_docs: /tools/
not_in_nav: listings/
hooks: [docs/tools/listings.py]
# Links name whole files, so the site also works when it is opened from a disk.
use_directory_urls: false

# With `strict`, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

extra_css: [assets/site.css]

plugins:
  - search:
      # So that `batch_size` is found within `loader.batch_size` and `Loader(batch_size=8)`.
      separator: '[\s\-,:=.()\[\]"`/]+'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      # The same anchors as a repository's viewer gives.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Start:
      - index.md
      - start/install.md
      - start/tour.md
      - start/from-torch.md
      - start/from-tf-data.md
      - start/recipes.md
  - Concepts:
      - concepts/steps-and-epochs.md
      - concepts/guarantees.md
      - concepts/limits.md
      - concepts/glossary.md
  - Guides:
      - Data:
          - guides/data/sources.md
          - guides/data/transforms.md
          - guides/data/tables.md
          - guides/data/csv.md
          - guides/data/jsonl.md
          - guides/data/packing.md
          - guides/data/images.md
          - guides/data/image-augmentation.md
          - guides/data/audio.md
          - guides/data/tar.md
          - guides/data/tfrecords.md
          - guides/data/windows.md
          - guides/data/streams.md
          - guides/data/remote.md
          - guides/data/indexes.md
      - Batching:
          - guides/batching/sizes-and-epochs.md
          - guides/batching/batches.md
          - guides/batching/orders.md
          - guides/batching/mixing.md
          - guides/batching/draws.md
      - Speed:
          - guides/speed/profiling.md
          - guides/speed/workers.md
          - guides/speed/cache.md
          - guides/speed/echo.md
      - Reliability:
          - guides/reliability/checkpoints.md
          - guides/reliability/replay.md
          - guides/reliability/failures.md
      - Training:
          - guides/training/gpu.md
          - guides/training/accumulation.md
          - guides/training/growing.md
          - guides/training/hard-samples.md
          - guides/training/ranks.md
          - guides/training/stripes.md
          - guides/training/scaling.md
  - Frameworks:
      - frameworks/torch.md
      - frameworks/lightning.md
      - frameworks/transformers.md
      - frameworks/keras.md
      - frameworks/tensorflow.md
      - frameworks/jax.md
      - frameworks/ray.md
  - Extending:
      - extending/writing.md
      - extending/testing.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/report.md
      - reference/formats.md
      - reference/benchmarks.md
  - Internals:
      - internals/architecture.md
      - internals/life-of-a-batch.md
      - internals/contributing.md
