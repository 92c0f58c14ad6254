from .adam import Adam8bit, AdamW8bit

__all__ = ["Adam8bit", "AdamW8bit"]
