from .teacher import teach

__all__ = ["teach"]
