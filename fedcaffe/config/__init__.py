"""What the user wrote: files, presets and overrides."""
