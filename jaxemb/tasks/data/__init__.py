"""From users' files and tables to examples with labels."""
