"""Check that every node of a cluster can access a command's paths."""

import os
from collections.abc import Sequence
from dataclasses import replace

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tipray.core.errors import TiprayError, summarize_error
from tipray.filesystem.location import WILDCARD_PATTERN, Location
from tipray.store.manifest import MANIFEST_FILE

MAX_CHECKED_PATHS = 100


def _get_access_error(location: Location) -> str | None:
    try:
        return None if location.is_file() or location.is_directory() else "it does not exist"
    except (OSError, TiprayError) as error:
        return summarize_error(error)


def _get_access_errors(locations: Sequence[Location]) -> list[str | None]:
    return [_get_access_error(location) for location in locations]


def _get_probe_path(location: Location) -> Location:
    """Return the path to test: a glob's fixed prefix, a directory's manifest, or `location`."""
    if _get_access_error(location):
        return replace(location, path=os.path.dirname(WILDCARD_PATTERN.split(location.path)[0]))
    return location / MANIFEST_FILE if (location / MANIFEST_FILE).is_file() else location


def check_paths_visible(locations: Sequence[Location]) -> None:
    """Raise `TiprayError` if a live node with CPUs cannot access one of `locations`."""
    probe_paths = [_get_probe_path(location) for location in locations[:MAX_CHECKED_PATHS]]
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    check_access = ray.remote(num_cpus=0)(_get_access_errors)
    references = [
        check_access.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], True)
        ).remote(probe_paths)
        for node in nodes
    ]
    for node, errors in zip(nodes, ray.get(references), strict=True):
        for location, error in zip(locations, errors, strict=False):
            if error:
                raise TiprayError(
                    f"node {node['NodeManagerAddress']} cannot access {location} ({error}): "
                    "use a shared file system or an object store"
                )
