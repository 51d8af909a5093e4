"""What an arrival does, who is next, and when that is due. Nothing here does any I/O."""
