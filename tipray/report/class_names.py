"""Names for classes in the page, of which no two look the same."""

from collections import Counter

from tipray.data.classes import NO_CLASS, ClassVocabulary, normalize_class_name

NO_CLASS_NAME = "no class fits"


def list_display_names(vocabulary: ClassVocabulary) -> list[str]:
    """Return a name for each class, and last for ``NO_CLASS``.

    A repeated name gets its index and its neighbors, which tell ImageNet's two cranes apart.

    >>> list_display_names(ClassVocabulary(3, ["crane", "cradle", "Crane"]))
    ['crane (#0, next to cradle)', 'cradle', 'Crane (#2, next to cradle)', 'no class fits']
    """
    if not vocabulary.names:
        return [*(f"class {index}" for index in range(vocabulary.class_count)), NO_CLASS_NAME]
    names = [*vocabulary.names, NO_CLASS_NAME]
    counts = Counter(map(normalize_class_name, names))
    display_names = list(names)
    for index, name in enumerate(names[:NO_CLASS]):
        if counts[normalize_class_name(name)] > 1 or not name.strip():
            neighbors = names[max(index - 1, 0) : index] + names[:NO_CLASS][index + 1 : index + 2]
            context = " and ".join(neighbor.partition(",")[0] for neighbor in neighbors)
            display_names[index] = f"{name} (#{index}, next to {context})"
    return display_names
