"""Arguments in, tables out. Each command imports what is heavy only when it runs."""
