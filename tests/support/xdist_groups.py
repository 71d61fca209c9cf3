"""A pytest plugin that keeps tests which share an expensive fixture on one xdist worker."""

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the users of the S3 server, which the cluster uses too. Group the rest by file."""
    for item in items:
        uses_s3_server = "s3_server" in getattr(item, "fixturenames", ())
        name = "s3-server" if uses_s3_server else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(name))
