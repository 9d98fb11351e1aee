"""Schema fitting, which infers the fields that encode each column."""
