"""The few-shot experiment: five demonstrations of a new kind of task."""
