"""The few-shot experiment: five demonstrations of a new task type."""
