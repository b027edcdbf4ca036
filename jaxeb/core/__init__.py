"""What every layer shares: the pytree base, statuses, input checks and batching."""
