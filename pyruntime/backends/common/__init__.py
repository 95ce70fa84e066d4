"""Code that several backends share: batching, errors, signatures and parameters."""
