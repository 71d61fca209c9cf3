"""The package's loggers. They are silent until the application configures ``logging``."""

import logging

ROOT_LOGGER_NAME = "tipray"

logging.getLogger(ROOT_LOGGER_NAME).addHandler(logging.NullHandler())


def get_logger(module_name: str) -> logging.Logger:
    """Return the logger of `module_name`, below the package's silent root logger."""
    return logging.getLogger(module_name)
