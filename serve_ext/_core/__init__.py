"""What every step of a request shares. Nothing here knows Ray, or reads a clock of its own."""
