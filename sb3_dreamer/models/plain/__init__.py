"""Second opinions, from small networks without memory that cannot learn chance by heart."""
