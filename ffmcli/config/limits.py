"""Size limits, each far above realistic use. Input that exceeds one is rejected immediately."""

MAX_LINE_BYTES = 16 << 20
MAX_ROW_ENTRIES = 100_000
MAX_FIELDS = 4096
MAX_FEATURES = 2**31 - 2**16
MAX_FACTORS = 1024
MAX_REGIONS = 256
MAX_PAIR_BITS = 30
MAX_THREADS = 1024
