"""Writing files whole, reading damaged ones, and bringing older formats up to date."""
