"""Other systems' manifests, routes and transports. Each folder holds one system's."""
