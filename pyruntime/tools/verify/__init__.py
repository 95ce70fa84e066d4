"""`pyruntime verify`: compares a running graph with its models called one by one."""
