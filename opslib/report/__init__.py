"""Tables, charts and log lines."""
