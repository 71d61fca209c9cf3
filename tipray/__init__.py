"""Find the inputs that a classifier got wrong, without their labels.

Names are imported on first use, so that ``import tipray`` loads neither torch nor Ray.
"""

import lazy_loader

from tipray.core.version import __version__ as __version__

# The public names are listed in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
