"""From picture files to labels and boxes."""
