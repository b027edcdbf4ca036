"""From the data that users hold to observations."""
