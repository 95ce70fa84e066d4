"""Serves Seldon's pipelines and models on their Kafka topics. It needs the `kafka` extra."""
