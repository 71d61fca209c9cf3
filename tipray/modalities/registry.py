"""The modalities, by the name that a pool states."""

from dataclasses import replace

from tipray.core.errors import TiprayError
from tipray.core.options import DEFAULT_SECOND_OPINION, Evidence
from tipray.data.modality_names import IMAGE, TABLE, TEXT
from tipray.modalities.image.modality import ImageModality
from tipray.modalities.modality import Modality
from tipray.modalities.table.modality import TableModality
from tipray.modalities.text.modality import TextModality

MODALITIES: dict[str, Modality] = {
    IMAGE: ImageModality(),
    TEXT: TextModality(),
    TABLE: TableModality(),
}


def resolve_second_opinion(evidence: Evidence, modality_name: str) -> Evidence:
    """Return `evidence` with the default second opinion replaced by that of the modality."""
    if evidence.second_opinion != DEFAULT_SECOND_OPINION:
        return evidence
    modality = MODALITIES[modality_name]
    if modality.default_second_opinion is None:
        raise TiprayError(
            f"{modality.plural_name} have no default second opinion: name a model in "
            "`second_opinion=`"
        )
    return replace(evidence, second_opinion=modality.default_second_opinion)
