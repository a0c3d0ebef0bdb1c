"""Layout detectors: each recognises one way to arrange scans and labels in a directory."""
