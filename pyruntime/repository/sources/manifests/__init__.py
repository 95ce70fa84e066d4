"""Graphs and models that Kubernetes manifests describe. Plugins define the kinds of manifest."""
