"""The schema, and the encoding of whole blocks and single rows with it."""
