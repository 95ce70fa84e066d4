"""What several backends share: batching, signatures and settings."""
