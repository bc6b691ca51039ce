"""Models: the protocol, the registry of providers, and the HTTP client behind the real ones."""
