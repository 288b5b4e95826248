"""Holds `tensorspec_utils`, which RT-1 and other programs import by that path."""
