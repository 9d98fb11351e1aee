"""Settings, table options, limits and messages. These modules import no heavy library."""
