"""Reading a YAML file into a checked configuration."""
