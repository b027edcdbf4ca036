"""What every layer shares: the pytree base, statuses and input checks."""
