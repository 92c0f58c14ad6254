"""Static scales for attention: the int8 KV cache, and the recorder for serving engines."""
