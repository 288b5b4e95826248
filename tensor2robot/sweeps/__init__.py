"""What `t2r sweep` and `t2r compare` do. Nothing here imports TensorFlow."""
