"""What earlier builds have left that still holds, so that steps 2 and 3 can be skipped."""
