"""The files that jaxemb writes for its users, and reads back."""
