"""The figures of the live view, which are gathered only while somebody asks for them."""
