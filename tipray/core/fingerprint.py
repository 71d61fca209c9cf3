"""Content digests that name stored results."""

import hashlib
import json
from typing import Any

import numpy as np


def compute_fingerprint(*parts: Any) -> str:
    """Return a 16-character SHA-256 prefix of JSON values and contiguous arrays."""
    digest = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        digest.update(part.data if is_array else json.dumps(part, sort_keys=True).encode())
    return digest.hexdigest()[:16]
