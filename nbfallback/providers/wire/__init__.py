"""The four wire protocols. Each module has a `RequestWriter` and a `ReplyReader`, and none does any I/O."""
