"""Features that depend on the rows' time: decay, unseen days, repeated rows and expiration."""
