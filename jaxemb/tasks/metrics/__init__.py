"""The official scores of the tasks."""
