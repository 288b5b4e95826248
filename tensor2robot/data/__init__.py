"""Files to batches and back: readers, input generators and writers, all driven by specs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
