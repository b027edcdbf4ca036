"""The model that every family shares: units, their centres, a prior's fields, and learners."""
