"""Models on disk: the jaxemb format, Hugging Face folders and bilm files."""
