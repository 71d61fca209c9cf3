"""Aliases of the ImageNet classes: WordNet ids and synonyms."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import distribution

WORDNET_ID_PATTERN = re.compile(r"n\d{8}(?!\d)")
IMAGENET_CLASS_COUNT = 1000


def get_imagenet_aliases(class_count: int, names: Sequence[str] | None) -> list[list[str]]:
    """Return the WordNet id and synonyms of each class that is an ImageNet class.

    Classes are matched by `names`, so a subset or another order is read correctly. The standard
    order is assumed only for 1,000 classes without names.
    """
    synonyms = _load_synonyms()
    standard_ids = _read_timm_resource("imagenet_synsets.txt").split()
    first_names = [name.split(",")[0].strip().replace("_", " ").casefold() for name in names or ()]
    match_count = sum(
        first_name in synonyms[wordnet_id]
        for first_name, wordnet_id in zip(first_names, standard_ids, strict=False)
    )
    if class_count == IMAGENET_CLASS_COUNT and match_count >= 0.9 * len(first_names):
        return [[wordnet_id, *synonyms[wordnet_id]] for wordnet_id in standard_ids]
    by_name: dict[str, list[str]] = {}
    for wordnet_id in standard_ids:
        for synonym in synonyms[wordnet_id]:
            by_name.setdefault(synonym, []).append(wordnet_id)
    ids_by_class = (
        [match[0]] if (match := WORDNET_ID_PATTERN.match(name)) else by_name.get(name, [])
        for name in first_names
    )
    return [
        [name for wordnet_id in ids for name in (wordnet_id, *synonyms.get(wordnet_id, ()))]
        for ids in ids_by_class
    ]


@cache
def _load_synonyms() -> dict[str, list[str]]:
    rows = (
        line.partition("\t")
        for line in _read_timm_resource("imagenet_synset_to_lemma.txt").splitlines()
    )
    return {wordnet_id: lemmas.casefold().split(", ") for wordnet_id, _, lemmas in rows}


def _read_timm_resource(name: str) -> str:
    # Read from timm's package data, because importing timm takes seconds.
    return distribution("timm").locate_file(f"timm/data/_info/{name}").read_text()
