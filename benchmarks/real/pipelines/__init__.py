"""The pipelines, by name. Importing one needs only NumPy, so a worker loads only what it runs."""

from real.pipelines import embed, image, mixed, rerank, tabular

MEASURED = {one.name: one for one in (embed.EMBED, rerank.RERANK, image.IMAGE, tabular.TABULAR)}
PIPELINES = MEASURED | {one.name: one for one in mixed.BULK}
