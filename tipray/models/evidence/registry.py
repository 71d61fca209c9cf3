"""The sources that need a forward pass beyond the model's own."""

from tipray.models.evidence import adapted_batch_norm, second_opinion, views
from tipray.models.evidence.source import SourceFactory

COSTLY_SOURCE_FACTORIES: tuple[SourceFactory, ...] = (
    views.create_source,
    adapted_batch_norm.create_source,
    second_opinion.create_source,
)
