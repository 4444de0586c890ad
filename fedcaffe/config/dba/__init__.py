"""The files of the DBA paper's published code: settings, checkpoints and results."""
