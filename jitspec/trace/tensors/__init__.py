"""The rules for torch: its operators, the calls around them, and its modes."""
