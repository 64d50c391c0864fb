"""Many problems on the hardware: lanes, chunks, the pilot and retries. Plain arrays out."""
