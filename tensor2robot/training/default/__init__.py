"""The default engine: compiled loops of steps, on one device or under `tf.distribute`."""
