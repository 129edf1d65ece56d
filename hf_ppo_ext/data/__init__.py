"""Datasets, prompts and chats."""
