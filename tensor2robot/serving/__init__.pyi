from .server import PolicyServer

__all__ = ["PolicyServer"]
