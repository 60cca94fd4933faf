"""`--serve`: the HTTP inference API."""
