"""What makes JAX fast: batching, memory layout, threads, sharding and block sizes. No statistics."""
