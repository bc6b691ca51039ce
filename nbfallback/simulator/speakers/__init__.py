"""The server's side of each wire protocol. They share no code with the client's codecs, which they test."""
