"""Where models come from: folders, object stores, manifests and load requests."""
