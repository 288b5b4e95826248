"""The few-shot split of Meta-World, from one camera and the hand's own state."""
