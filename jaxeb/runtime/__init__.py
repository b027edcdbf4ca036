"""What makes JAX fast: batching, layout, threads, sharding and block sizes. No statistics."""
