"""Request traces: which requests are sampled, and how their records are written or exported."""
