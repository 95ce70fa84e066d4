"""The server's command line. Flags that Triton also has are spelled as it spells them."""
