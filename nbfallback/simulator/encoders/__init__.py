"""The server's side of each wire protocol. It shares no code with the client's side, which it is used to test."""
