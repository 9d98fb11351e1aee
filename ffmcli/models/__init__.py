"""The model types, each with its weight layout, scoring kernel and update kernel."""
