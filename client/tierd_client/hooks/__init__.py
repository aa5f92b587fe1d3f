"""Hooks: they tell the runtime what is used now, and move nothing themselves."""
