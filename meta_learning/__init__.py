"""Meta-learning: task models, their learners and inner loops, task batches and meta policies."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
