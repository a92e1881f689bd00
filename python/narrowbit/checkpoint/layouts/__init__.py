"""One reader for each way in which a tool stores quantized weights."""
