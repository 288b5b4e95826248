"""One module for each format that `t2r import` reads. The module's name is the format's."""
