"""Jobs made of training runs."""
