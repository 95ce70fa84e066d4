"""The live view: a web page, at /ui on the HTTP port, that shows the models and their traffic."""
