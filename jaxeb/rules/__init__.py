"""Direct rules and statistics: data in, estimates out."""
