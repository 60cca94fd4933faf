"""The HTTP client, TLS configuration and resumable downloads. Import it lazily: local files do not need it."""
